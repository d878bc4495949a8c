#![allow(unused)]
use operator_tests::*;

#[on::create(errors = "skip")]
async fn provision(_: &Widget) {}

fn main() {}
