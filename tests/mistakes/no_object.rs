#![allow(unused)]
use operator_tests::*;

#[on::create]
async fn provision() {}

fn main() {}
