// Greets each ConfigMap that has the label `greet`.

use k8s_openapi::api::core::v1::ConfigMap;
use operator_runtime::prelude::*;

#[on::create(labels = "greet", plannable)]
async fn greet(map: &ConfigMap, edit: Edit, events: Events) {
    edit.annotation("greeting", format!("Hello, {}", map.name_any()));
    events.normal("Greeted", "said hello");
}

#[tokio::main]
async fn main() -> ExitCode {
    Operator::new("greeter.example.com").cli().await
}
