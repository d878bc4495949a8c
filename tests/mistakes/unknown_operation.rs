#![allow(unused)]
use operator_tests::*;

#[on::validate(operations = ["PATCH"])]
async fn check(_: &Widget) {}

fn main() {}
