#![allow(unused)]
use operator_tests::*;

#[on::event(retries = 3)]
async fn seen(_: &Widget) {}

fn main() {}
