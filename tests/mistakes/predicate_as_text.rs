#![allow(unused)]
use operator_tests::*;

#[on::create(when = "is_large")]
async fn provision(_: &Widget) {}

fn main() {}
