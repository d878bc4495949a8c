#![allow(unused)]
use operator_tests::*;

#[on::create(labels = "app: db")]
async fn provision(_: &Widget) {}

fn main() {}
