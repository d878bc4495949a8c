#![allow(unused)]
use operator_tests::*;

#[on::update(new = "Ready")]
async fn follow(_: &Widget) {}

fn main() {}
