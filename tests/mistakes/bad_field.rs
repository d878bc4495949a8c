#![allow(unused)]
use operator_tests::*;

#[on::update(field = "spec.containers[0].image")]
async fn resize(_: &Widget) {}

fn main() {}
