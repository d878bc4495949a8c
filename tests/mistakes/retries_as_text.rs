#![allow(unused)]
use operator_tests::*;

#[on::create(retries = "3")]
async fn provision(_: &Widget) {}

fn main() {}
