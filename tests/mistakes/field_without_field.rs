#![allow(unused)]
use operator_tests::*;

#[on::field]
async fn follow(_: &Widget) {}

fn main() {}
