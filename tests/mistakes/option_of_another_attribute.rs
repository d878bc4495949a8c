#![allow(unused)]
use operator_tests::*;

#[on::create(optional = true)]
async fn provision(_: &Widget) {}

fn main() {}
