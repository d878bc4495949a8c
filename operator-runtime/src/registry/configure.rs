//! Applies the settings that override the attributes' options at start-up:
//! `Operator::default_backoff` and `Operator::configure`.
//!
//! One `.configure` can name several handlers, because a function with several attributes makes one
//! handler for each, and all have the function's name. Each of those handlers gets the options that
//! its own attribute takes. An option that none of them takes is an error.

use operator_core::{
    planner::{Handler, HandlerKind, Schedule, Timer},
    stored::record::{self, Selectors},
    syntax::{
        cron::Cron, field_selector::FieldSelector, nearest::nearest, schedule::Rate,
        selector::Selector,
    },
};

use super::Function;
use crate::{
    Error,
    config::{Config, HandlerOptions},
};

pub(super) fn apply(config: &Config, functions: &mut [Function]) -> Result<(), Error> {
    for function in functions.iter_mut() {
        let retry = &mut function.handler.retry;
        retry.backoff = retry.backoff.or(config.default_backoff);
    }
    for (id, options) in &config.configured {
        configure_named(id, options, functions)
            .map_err(|why| Error::Setup(format!("`.configure({id:?}, ..)`: {why}")))?;
    }
    Ok(())
}

/// Applies one `.configure`. `id` is a handler's name, such as `resize`, or one whole key, such as
/// `resize/update/spec.size`.
fn configure_named(
    id: &str,
    options: &HandlerOptions,
    functions: &mut [Function],
) -> Result<(), String> {
    let attributes: Vec<_> = functions
        .iter()
        .filter(|function| record::names(id, &function.handler.key))
        .map(|function| function.registration.attribute)
        .collect();
    if attributes.is_empty() {
        return Err(no_such_handler(id, functions));
    }
    options.check(&attributes)?;
    for function in functions {
        if record::names(id, &function.handler.key) {
            let taken = options.taken_by(function.registration.attribute);
            override_options(function, &taken)?;
        }
    }
    Ok(())
}

fn no_such_handler(id: &str, functions: &[Function]) -> String {
    let names_and_keys =
        functions.iter().flat_map(|function| [&*function.handler.name, &*function.handler.key]);
    match nearest(id, names_and_keys) {
        Some(near) => format!("there is no such handler; the nearest is {near:?}"),
        None => "there is no such handler".into(),
    }
}

/// Replaces each option of `function` that is set in `options`.
fn override_options(function: &mut Function, options: &HandlerOptions) -> Result<(), String> {
    let handler = &mut function.handler;
    override_selectors(handler, options)?;

    let retry = &mut handler.retry;
    retry.retries = options.retries.or(retry.retries);
    retry.backoff = options.backoff.or(retry.backoff);
    retry.timeout = options.timeout.or(retry.timeout);
    retry.deadline = options.deadline.or(retry.deadline);
    retry.errors = options.errors.unwrap_or(retry.errors);

    let limits = &mut handler.limits;
    limits.concurrency = options.concurrency.or(limits.concurrency);
    limits.debounce = options.debounce.or(limits.debounce);
    if let Some(rate) = &options.rate {
        limits.rate = Some(rate.parse::<Rate>().map_err(|why| why.to_string())?);
    }

    match &mut handler.kind {
        HandlerKind::Timer(timer) => override_timer(timer, options)?,
        HandlerKind::Daemon { initial_delay } => {
            *initial_delay = options.initial_delay.unwrap_or(*initial_delay);
        }
        _ => {}
    }
    function.grace = options.grace.unwrap_or(function.grace);
    Ok(())
}

fn override_selectors(handler: &mut Handler, options: &HandlerOptions) -> Result<(), String> {
    let HandlerOptions { labels, annotations, fields, .. } = options;
    if labels.is_none() && annotations.is_none() && fields.is_none() {
        return Ok(());
    }
    let filter = &mut handler.filter;
    if let Some(labels) = labels {
        filter.labels = Selector::for_labels(labels).map_err(|why| why.to_string())?;
    }
    if let Some(annotations) = annotations {
        filter.annotations = annotations.parse::<Selector>().map_err(|why| why.to_string())?;
    }
    if let Some(fields) = fields {
        filter.field_selector = fields.parse::<FieldSelector>().map_err(|why| why.to_string())?;
    }
    // Another installation of the same program may set other selectors, such as `shard=b`. So the
    // planner notes these selectors in an object's record, to tell which installation handles the
    // object.
    let selectors = Selectors {
        labels: filter.labels.to_string(),
        annotations: filter.annotations.to_string(),
        fields: filter.field_selector.to_string(),
    };
    handler.configured_selectors = Some(selectors.into());
    Ok(())
}

fn override_timer(timer: &mut Timer, options: &HandlerOptions) -> Result<(), String> {
    timer.initial_delay = options.initial_delay.unwrap_or(timer.initial_delay);
    timer.idle = options.idle.or(timer.idle);
    if let Some(interval) = options.interval {
        timer.schedule = Schedule::Interval(interval);
    }
    if let Some(cron) = &options.cron {
        timer.schedule = Schedule::Cron(Cron::parse(cron).map_err(|why| why.to_string())?);
    }
    Ok(())
}
