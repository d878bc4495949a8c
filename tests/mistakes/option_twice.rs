#![allow(unused)]
use operator_tests::*;

#[on::create(retries = 1, retries = 2)]
async fn provision(_: &Widget) {}

fn main() {}
