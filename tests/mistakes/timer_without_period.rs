#![allow(unused)]
use operator_tests::*;

#[on::timer]
async fn tick(_: &Widget) {}

fn main() {}
