#![allow(unused)]
use operator_tests::*;

#[on::create(backoff = "30")]
async fn provision(_: &Widget) {}

fn main() {}
