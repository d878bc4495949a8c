//! The command `handlers`: prints a table of the handlers that are compiled into the binary, each
//! with its filters and its place in the source. It needs no cluster.

use std::process::ExitCode;

use operator_core::{planner::HandlerKind, time::rounded};

use super::printing;
use crate::{
    Error,
    commands::admin::table,
    config::Config,
    registry::{Function, Registry},
};

pub(super) fn print(config: &Config) -> Result<ExitCode, Error> {
    let registry = Registry::new(config)?;
    let mut rows = Vec::new();
    for function in registry.functions() {
        // `Sweep` is not the user's handler, so it is not listed. The SDK adds it to delete the
        // children that the garbage collector cannot, such as those in other namespaces.
        if !matches!(function.handler.kind, HandlerKind::Sweep) {
            rows.push(row(function));
        }
    }
    printing::print(&table::render(["RESOURCE", "HANDLER", "FILTER", "SOURCE"], rows))?;
    Ok(ExitCode::SUCCESS)
}

fn row(function: &Function) -> [String; 4] {
    let resource = match &function.registration.subject {
        Some((id, _)) => format!("{id}/{}", id.version),
        // A handler such as `on::startup` is for no resource.
        None => String::new(),
    };
    let place = function.registration.place;
    let key = function.handler.key.to_string();
    [resource, key, options_of(function).join("; "), format!("{}:{}", place.file, place.line)]
}

/// The column FILTER: the options of the handler's attribute that decide when the handler runs.
fn options_of(function: &Function) -> Vec<String> {
    let filter = &function.handler.filter;
    let limits = &function.handler.limits;
    let selectors = [
        ("labels", filter.labels.to_string()),
        ("annotations", filter.annotations.to_string()),
        ("fields", filter.field_selector.to_string()),
    ];

    let mut options = Vec::new();
    for (name, selector) in selectors {
        if !selector.is_empty() {
            options.push(format!("{name}: {selector}"));
        }
    }
    if let Some(concurrency) = limits.concurrency {
        options.push(format!("concurrency: {concurrency}"));
    }
    if let Some(rate) = limits.rate {
        options.push(format!("rate: {rate}"));
    }
    if let Some(debounce) = limits.debounce {
        options.push(format!("debounce: {}", rounded(debounce)));
    }
    if filter.when {
        options.push("when".into());
    }
    if function.registration.options.plannable == Some(true) {
        options.push("plannable".into());
    }
    options
}
