#![allow(unused)]
use operator_tests::*;

#[on::create("v1", "pods")]
async fn seen(_: &DynamicObject) {}

fn main() {}
