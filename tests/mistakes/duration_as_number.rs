#![allow(unused)]
use operator_tests::*;

#[on::create(timeout = 30)]
async fn provision(_: &Widget) {}

fn main() {}
