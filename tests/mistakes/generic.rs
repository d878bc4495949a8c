#![allow(unused)]
use operator_tests::*;

#[on::create]
async fn provision<K>(_: &K) {}

fn main() {}
