#![allow(unused)]
use operator_tests::*;

#[on::create("apps", "v1", "Deployment")]
async fn seen(_: &DynamicObject) {}

fn main() {}
