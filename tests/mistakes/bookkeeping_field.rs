#![allow(unused)]
use operator_tests::*;

#[on::update(field = "metadata.resourceVersion")]
async fn resize(_: &Widget) {}

fn main() {}
