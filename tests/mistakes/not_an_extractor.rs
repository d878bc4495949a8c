#![allow(unused)]
use operator_tests::*;

struct Cloud;

#[on::create]
async fn provision(_: &Widget, _: Cloud) {}

fn main() {}
