#![allow(unused)]
use operator_tests::*;

#[on::timer(cron = "61 * * * *")]
async fn tick(_: &Widget) {}

fn main() {}
