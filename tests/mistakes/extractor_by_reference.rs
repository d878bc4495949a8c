#![allow(unused)]
use operator_tests::*;

#[on::create]
async fn provision(_: &Widget, _: &Client) {}

fn main() {}
