#![allow(unused)]
use k8s_openapi::api::core::v1::Secret;
use operator_tests::*;

#[on::create]
async fn provision(_: &Widget, _: Api<Secret>) {}

fn main() {}
