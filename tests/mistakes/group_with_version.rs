#![allow(unused)]
use operator_tests::*;

#[on::create(group = "apps/v1", version = "v1", plural = "deployments")]
async fn seen(_: &DynamicObject) {}

fn main() {}
