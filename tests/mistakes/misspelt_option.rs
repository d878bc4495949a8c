#![allow(unused)]
use operator_tests::*;

#[on::create(retires = 3)]
async fn provision(_: &Widget) {}

fn main() {}
