#![allow(unused)]
use k8s_openapi::api::core::v1::Secret;
use operator_tests::*;

#[on::create]
async fn provision(_: &Widget, secrets: Children<Secret>) -> Result<Secret> {
    secrets.apply(Secret::default()).await
}

fn main() {}
