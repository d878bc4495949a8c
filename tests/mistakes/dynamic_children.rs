#![allow(unused)]
use operator_tests::*;

#[on::create]
async fn provision(_: &Widget, _: Children<DynamicObject>) {}

fn main() {}
