#![allow(unused)]
use operator_tests::*;

#[derive(Deserialize)]
struct DatabaseSpec {}

#[on::create]
async fn provision(_: &DatabaseSpec) {}

fn main() {}
