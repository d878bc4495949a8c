use operator_runtime::prelude::*;

#[rbac("pods", get, delte)]
async fn evict() {}

#[rbac("*", get)]
async fn everything() {}

#[rbac(String, get)]
async fn not_a_resource() {}

#[rbac("pods")]
async fn no_verb() {}

fn main() {}
