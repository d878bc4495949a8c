#![allow(unused)]
use operator_tests::*;

#[on::create]
async fn provision(_: &DynamicObject) {}

fn main() {}
