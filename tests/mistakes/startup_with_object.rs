#![allow(unused)]
use operator_tests::*;

#[on::startup]
async fn start(_: &Widget) {}

fn main() {}
