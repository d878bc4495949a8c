#![allow(unused)]
use operator_tests::*;

#[on::timer(interval = "0s")]
async fn tick(_: &Widget) {}

fn main() {}
