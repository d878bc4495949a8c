#![allow(unused)]
use operator_tests::*;

#[on::create(rate = "10 a second")]
async fn one(_: &Widget) {}

#[on::create(concurrency = 0)]
async fn two(_: &Widget) {}

#[on::reconcile(debounce = "soon")]
async fn three(_: &Widget) {}

#[on::create(fields = "spec.nodeName in (a)")]
async fn four(_: &Widget) {}

fn main() {}
