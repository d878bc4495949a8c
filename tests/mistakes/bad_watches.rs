#![allow(unused)]
use operator_tests::*;

#[on::reconcile(watches = Widget)]
async fn level(_: &Widget) {}

fn main() {}
