//! The attributes, and the one table of the options that each takes.

use Attribute::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Attribute {
    Create,
    Update,
    Field,
    Delete,
    Resume,
    Event,
    Reconcile,
    Timer,
    Daemon,
    Index,
    Startup,
    Cleanup,
    Login,
    Probe,
    Validate,
    Mutate,
    Convert,
    Source,
}

impl Attribute {
    pub(crate) fn name(self) -> String {
        format!("on::{self:?}").to_lowercase()
    }

    /// Whether the function's first parameter is an object.
    pub(crate) fn is_for_objects(self) -> bool {
        OBJECTS.contains(&self)
    }
}

/// What an option's value looks like.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Shape {
    Id,
    Text,
    Labels,
    Annotations,
    Fields,
    Field,
    Paths,
    Expected,
    Predicate,
    Hook,
    Count,
    PositiveCount,
    Rate,
    Duration,
    PositiveDuration,
    Cron,
    Errors,
    Flag,
    Watches,
    Operations,
    Policy,
    Subresource,
    ConditionType,
}

pub(crate) struct OptionSpec {
    pub(crate) name: &'static str,
    pub(crate) shape: Shape,
    pub(crate) on: &'static [Attribute],
    pub(crate) example: &'static str,
}

const ALL: &[Attribute] = &[
    Create, Update, Field, Delete, Resume, Event, Reconcile, Timer, Daemon, Index, Startup,
    Cleanup, Login, Probe, Validate, Mutate, Convert, Source,
];
const OBJECTS: &[Attribute] = &[
    Create, Update, Field, Delete, Resume, Event, Reconcile, Timer, Daemon, Index, Validate, Mutate,
];
const ADMISSION: &[Attribute] = &[Validate, Mutate];
const WRITING: &[Attribute] =
    &[Create, Update, Field, Delete, Resume, Event, Reconcile, Timer, Daemon];
const RETRIED: &[Attribute] =
    &[Create, Update, Field, Delete, Resume, Reconcile, Timer, Daemon, Startup];
const RESTARTED: &[Attribute] =
    &[Create, Update, Field, Delete, Resume, Reconcile, Timer, Daemon, Startup, Source];
const RETRIED_OBJECTS: &[Attribute] =
    &[Create, Update, Field, Delete, Resume, Reconcile, Timer, Daemon];
const BOUNDED: &[Attribute] = &[
    Create, Update, Field, Delete, Resume, Event, Reconcile, Timer, Index, Startup, Cleanup, Login,
    Probe, Validate, Mutate,
];
const RECORDED: &[Attribute] = &[Create, Update, Field, Delete];
const LIMITED: &[Attribute] = &[Create, Update, Field, Delete, Resume, Reconcile, Timer];
const PLANNABLE: &[Attribute] =
    &[Create, Update, Field, Delete, Resume, Event, Reconcile, Timer, Startup];
const WITH_DEADLINE: &[Attribute] =
    &[Create, Update, Field, Delete, Resume, Reconcile, Timer, Startup];

const fn option(
    name: &'static str,
    shape: Shape,
    on: &'static [Attribute],
    example: &'static str,
) -> OptionSpec {
    OptionSpec { name, shape, on, example }
}

pub(crate) const OPTIONS: &[OptionSpec] = &[
    option("group", Shape::Text, OBJECTS, "\"velero.io\""),
    option("version", Shape::Text, OBJECTS, "\"v1\""),
    option("plural", Shape::Text, OBJECTS, "\"backups\""),
    option("id", Shape::Id, ALL, "\"provision\""),
    option("labels", Shape::Labels, OBJECTS, "\"app=db\""),
    option("annotations", Shape::Annotations, OBJECTS, "\"example.com/managed\""),
    option("fields", Shape::Fields, OBJECTS, "\"spec.nodeName=a\""),
    option("field", Shape::Field, OBJECTS, "\"spec.size\""),
    option("value", Shape::Expected, OBJECTS, "\"Ready\""),
    option("old", Shape::Expected, &[Update, Field, Validate, Mutate], "\"Pending\""),
    option("new", Shape::Expected, &[Update, Field, Validate, Mutate], "\"Ready\""),
    option("when", Shape::Predicate, OBJECTS, "is_large"),
    option("sensitive", Shape::Paths, OBJECTS, "\"spec.password\""),
    option("status", Shape::Text, WRITING, "\"backup\""),
    option("replace", Shape::Flag, WRITING, "true"),
    option(
        "condition",
        Shape::ConditionType,
        &[Create, Update, Field, Delete, Resume, Reconcile, Timer],
        "\"Ready\"",
    ),
    option("retries", Shape::Count, RETRIED, "5"),
    option("backoff", Shape::PositiveDuration, RESTARTED, "\"2s\""),
    option("timeout", Shape::PositiveDuration, BOUNDED, "\"30s\""),
    option("deadline", Shape::PositiveDuration, WITH_DEADLINE, "\"10m\""),
    option("errors", Shape::Errors, RETRIED, "\"permanent\""),
    option("concurrency", Shape::PositiveCount, LIMITED, "4"),
    option("rate", Shape::Rate, LIMITED, "\"10/s\""),
    option("debounce", Shape::PositiveDuration, &[Update, Field, Reconcile], "\"2s\""),
    option("plannable", Shape::Flag, PLANNABLE, "true"),
    option("on_failure", Shape::Hook, RETRIED_OBJECTS, "give_up"),
    option("finally", Shape::Hook, RECORDED, "unlock"),
    option("optional", Shape::Flag, &[Delete], "true"),
    option("unmatched", Shape::Flag, &[Delete], "true"),
    option("watches", Shape::Watches, &[Reconcile], "(Secret, map = users_of)"),
    option("interval", Shape::PositiveDuration, &[Timer], "\"30s\""),
    option("cron", Shape::Cron, &[Timer], "\"0 3 * * *\""),
    option("initial_delay", Shape::Duration, &[Timer, Daemon], "\"10s\""),
    option("idle", Shape::Duration, &[Timer], "\"1m\""),
    option("sharp", Shape::Flag, &[Timer], "true"),
    option("grace", Shape::Duration, &[Daemon, Source], "\"10s\""),
    option("operations", Shape::Operations, ADMISSION, "[\"CREATE\", \"DELETE\"]"),
    option("subresource", Shape::Subresource, ADMISSION, "\"status\""),
    option("side_effects", Shape::Flag, ADMISSION, "true"),
    option("failure_policy", Shape::Policy, ADMISSION, "\"Ignore\""),
    option("system_namespaces", Shape::Flag, ADMISSION, "true"),
];
