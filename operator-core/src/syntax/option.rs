//! The one table of the attributes' options, such as `retries` in `#[on::create(retries = 5)]`.
//!
//! A row of [`OPTIONS`] says what an option's value looks like, which attributes take the option,
//! and which other option it needs or excludes. The macros parse and check an attribute by this
//! table, and the runtime checks `Operator::configure` by it, so both allow the same options.
//!
//! The macros store each value in the field of the same name in the runtime's `Options`. A new
//! option therefore needs a row here, a field there, and the code that reads the field.

use super::attribute::{
    ADMISSION, ALL,
    Attribute::{self, *},
    FOR_OBJECTS,
};

/// What an option's value looks like.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ValueKind {
    /// A resource's group, version or plural: a string, or a constant.
    ResourcePart,
    /// A handler's name.
    Id,
    /// Any string but the empty string.
    Text,
    /// A label selector.
    LabelSelector,
    /// A label selector whose values can be any text.
    AnnotationSelector,
    /// A field selector.
    FieldSelector,
    /// A field's path, or a list of one or more paths.
    NonEmptyPaths,
    /// A field's path, or a list of paths that may be empty.
    Paths,
    /// What a field must contain: a literal, `present`, `absent`, or a list of those.
    Expected,
    /// The name of a `fn(&K) -> bool`.
    Predicate,
    /// The name of an async function that takes the object and extractors.
    Hook,
    /// A whole number.
    Count,
    /// A whole number of at least 1.
    PositiveCount,
    /// A count and a period, such as `"10/s"`.
    Rate,
    /// A duration, such as `"30s"`.
    Duration,
    /// A duration of at least a millisecond.
    PositiveDuration,
    /// A cron expression.
    Cron,
    /// The IANA name of a time zone.
    Zone,
    /// One field's path.
    Path,
    /// `"once"` or `"skip"`.
    Missed,
    /// `"retry"`, `"permanent"` or `"ignore"`.
    Errors,
    /// `true` or `false`. The option's name alone means `true`.
    Flag,
    /// `(K)` or `(K, map = function)`, with no `=` before it. Only this kind can be repeated.
    Watches,
    /// A list of admission operations, such as `"CREATE"`.
    Operations,
    /// A webhook's `failurePolicy`.
    FailurePolicy,
    /// The name of a subresource.
    Subresource,
    /// The type of a status condition.
    ConditionType,
}

/// One row of [`OPTIONS`].
pub struct OptionSpec {
    /// The name that the user writes.
    pub name: &'static str,
    /// What the value looks like.
    pub kind: ValueKind,
    /// The attributes that take the option, in the order in which error messages list them.
    pub attributes: &'static [Attribute],
    /// A valid value, which error messages show.
    pub example: &'static str,
    /// Another option that must be given with this option.
    pub needs: Option<Need>,
    /// Another option that must not be given with this option.
    pub excludes: Option<Exclusion>,
}

/// An option without which another option means nothing.
pub struct Need {
    /// The option that is needed.
    pub option: &'static str,
    /// The rest of the error message "`value` is about a field; ..", after the option's name.
    pub advice: &'static str,
}

/// An option that contradicts another option.
pub struct Exclusion {
    /// The option that is excluded.
    pub option: &'static str,
    /// Why the two options cannot be given together.
    pub reason: &'static str,
    /// What to change in the attribute.
    pub fix: &'static str,
}

/// Options of which an attribute must have at least one.
pub struct Requirement {
    /// The attribute that has the requirement.
    pub attribute: Attribute,
    /// Any one of these options meets the requirement.
    pub one_of: &'static [&'static str],
    /// The error message if none of them is given.
    pub advice: &'static str,
}

/// The handlers that can write to their object.
const WRITING: &[Attribute] =
    &[Create, Update, Field, Delete, Resume, Event, Reconcile, Timer, Daemon];
/// The handlers whose progress is stored on their object.
const RECORDED: &[Attribute] = &[Create, Update, Field, Delete];
/// The handlers that see an object both before and after a change.
const COMPARING: &[Attribute] = &[Update, Field, Validate, Mutate];
/// The handlers of an object that run until they succeed, and then end.
const FINISHING: &[Attribute] = &[Create, Update, Field, Delete, Resume, Reconcile, Timer];
/// The handlers of an object that get another attempt after an error.
const RETRIED_FOR_OBJECTS: &[Attribute] =
    &[Create, Update, Field, Delete, Resume, Reconcile, Timer, Daemon];
/// The handlers that get another attempt after an error, and can fail for good.
const RETRIED: &[Attribute] =
    &[Create, Update, Field, Delete, Resume, Reconcile, Timer, Daemon, Startup];
/// The handlers that take `backoff`: the retried handlers, and sources, which are restarted without
/// limit.
const WITH_BACKOFF: &[Attribute] =
    &[Create, Update, Field, Delete, Resume, Reconcile, Timer, Daemon, Startup, Source];
/// The handlers that take `timeout`: all except conversions, daemons and sources. Daemons and
/// sources are meant to run without end.
const WITH_TIMEOUT: &[Attribute] = &[
    Create, Update, Field, Delete, Resume, Event, Reconcile, Timer, Index, Startup, Cleanup, Login,
    Probe, Validate, Mutate,
];
/// The handlers that take `deadline`: the retried handlers, except daemons, which are meant to run
/// without end.
const WITH_DEADLINE: &[Attribute] =
    &[Create, Update, Field, Delete, Resume, Reconcile, Timer, Startup];
/// The handlers that the command `plan` can call.
const PLANNABLE: &[Attribute] =
    &[Create, Update, Field, Delete, Resume, Event, Reconcile, Timer, Startup];

/// `value`, `old` and `new` say what a field must contain, so each needs the option `field`.
const FIELD: Need =
    Need { option: "field", advice: "is about a field; add `field = \"status.phase\"`" };

const ZONE_OF_AN_INTERVAL: Exclusion = Exclusion {
    option: "interval",
    reason: "an `interval` is the same in every time zone",
    fix: "remove this",
};

/// Every option. `cargo xtask api` finds the options' names by reading this file's source text.
pub const OPTIONS: &[OptionSpec] = &[
    option("group", ValueKind::ResourcePart, FOR_OBJECTS, "\"velero.io\""),
    option("version", ValueKind::ResourcePart, FOR_OBJECTS, "\"v1\""),
    option("plural", ValueKind::ResourcePart, FOR_OBJECTS, "\"backups\""),
    option("id", ValueKind::Id, ALL, "\"provision\""),
    // Which objects and changes the handler is for.
    option("labels", ValueKind::LabelSelector, FOR_OBJECTS, "\"app=db\""),
    option("annotations", ValueKind::AnnotationSelector, FOR_OBJECTS, "\"example.com/managed\""),
    option("fields", ValueKind::FieldSelector, FOR_OBJECTS, "\"spec.nodeName=a\""),
    option("field", ValueKind::NonEmptyPaths, FOR_OBJECTS, "\"spec.size\""),
    option("value", ValueKind::Expected, FOR_OBJECTS, "\"Ready\"").needing(FIELD),
    option("old", ValueKind::Expected, COMPARING, "\"Pending\"").needing(FIELD),
    option("new", ValueKind::Expected, COMPARING, "\"Ready\"").needing(FIELD).excluding(
        Exclusion {
            option: "value",
            reason: "`value` and `new` both say what the field holds now",
            fix: "keep one",
        },
    ),
    option("when", ValueKind::Predicate, FOR_OBJECTS, "is_large"),
    // What is written to the object.
    option("sensitive", ValueKind::Paths, FOR_OBJECTS, "\"spec.password\""),
    option("status", ValueKind::Text, WRITING, "\"backup\""),
    option("replace", ValueKind::Flag, WRITING, "true"),
    option("condition", ValueKind::ConditionType, FINISHING, "\"Ready\""),
    // Retries and limits.
    option("retries", ValueKind::Count, RETRIED, "5"),
    option("backoff", ValueKind::PositiveDuration, WITH_BACKOFF, "\"2s\""),
    option("timeout", ValueKind::PositiveDuration, WITH_TIMEOUT, "\"30s\""),
    option("deadline", ValueKind::PositiveDuration, WITH_DEADLINE, "\"10m\""),
    option("errors", ValueKind::Errors, RETRIED, "\"permanent\""),
    option("concurrency", ValueKind::PositiveCount, FINISHING, "4"),
    option("rate", ValueKind::Rate, FINISHING, "\"10/s\""),
    option("debounce", ValueKind::PositiveDuration, &[Update, Field, Reconcile], "\"2s\""),
    option("plannable", ValueKind::Flag, PLANNABLE, "true"),
    option("on_failure", ValueKind::Hook, RETRIED_FOR_OBJECTS, "give_up"),
    option("finally", ValueKind::Hook, RECORDED, "unlock"),
    // Deletion and reconciling.
    option("optional", ValueKind::Flag, &[Delete], "true"),
    option("unmatched", ValueKind::Flag, &[Delete], "true"),
    option("while_deleting", ValueKind::Flag, &[Reconcile], "true"),
    option("watches", ValueKind::Watches, &[Reconcile], "(Secret, map = users_of)"),
    // Timers and long tasks.
    option("interval", ValueKind::PositiveDuration, &[Timer], "\"30s\"").excluding(Exclusion {
        option: "cron_field",
        reason: "a timer has an `interval` or a `cron_field`",
        fix: "keep one",
    }),
    option("cron", ValueKind::Cron, &[Timer], "\"0 3 * * *\"").excluding(Exclusion {
        option: "interval",
        reason: "a timer has an `interval` or a `cron`",
        fix: "keep one",
    }),
    option("cron_field", ValueKind::Path, &[Timer], "\"spec.schedule\"").excluding(Exclusion {
        option: "cron",
        reason: "a timer has a `cron` or a `cron_field`",
        fix: "keep one",
    }),
    option("zone", ValueKind::Zone, &[Timer], "\"Europe/Berlin\"").excluding(ZONE_OF_AN_INTERVAL),
    option("zone_field", ValueKind::Path, &[Timer], "\"spec.timeZone\"")
        .excluding(ZONE_OF_AN_INTERVAL),
    option("missed", ValueKind::Missed, &[Timer], "\"skip\""),
    option("initial_delay", ValueKind::Duration, &[Timer, Daemon], "\"10s\""),
    option("idle", ValueKind::Duration, &[Timer], "\"1m\""),
    option("sharp", ValueKind::Flag, &[Timer], "true").excluding(Exclusion {
        option: "cron",
        reason: "a `cron` timer is always sharp",
        fix: "remove this",
    }),
    option("grace", ValueKind::Duration, &[Daemon, Source], "\"10s\""),
    // Admission webhooks.
    option("operations", ValueKind::Operations, ADMISSION, "[\"CREATE\", \"DELETE\"]"),
    option("subresource", ValueKind::Subresource, ADMISSION, "\"status\""),
    option("side_effects", ValueKind::Flag, ADMISSION, "true"),
    option("failure_policy", ValueKind::FailurePolicy, ADMISSION, "\"Ignore\""),
    option("system_namespaces", ValueKind::Flag, ADMISSION, "true"),
];

/// The attributes that require an option, such as a timer, which requires a schedule.
pub const REQUIREMENTS: &[Requirement] = &[
    Requirement {
        attribute: Field,
        one_of: &["field"],
        advice: "name the field: `#[on::field(field = \"spec.size\")]`",
    },
    Requirement {
        attribute: Timer,
        one_of: &["interval", "cron", "cron_field"],
        advice: "say when it ticks: `interval = \"30s\"` or `cron = \"0 3 * * *\"`",
    },
];

/// A row that neither needs nor excludes another option.
const fn option(
    name: &'static str,
    kind: ValueKind,
    attributes: &'static [Attribute],
    example: &'static str,
) -> OptionSpec {
    OptionSpec { name, kind, attributes, example, needs: None, excludes: None }
}

impl OptionSpec {
    /// The row of the option with this name.
    pub fn named(name: &str) -> Option<&'static Self> {
        OPTIONS.iter().find(|spec| spec.name == name)
    }

    /// Whether `attribute` takes this option.
    pub fn is_taken_by(&self, attribute: Attribute) -> bool {
        self.attributes.contains(&attribute)
    }

    const fn needing(self, need: Need) -> Self {
        Self { needs: Some(need), ..self }
    }

    const fn excluding(self, exclusion: Exclusion) -> Self {
        Self { excludes: Some(exclusion), ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_taken(name: &str, attribute: Attribute) -> bool {
        OptionSpec::named(name).is_some_and(|spec| spec.is_taken_by(attribute))
    }

    #[test]
    fn each_option_has_one_row() {
        for spec in OPTIONS {
            let rows = OPTIONS.iter().filter(|other| other.name == spec.name);
            assert_eq!(rows.count(), 1, "{}", spec.name);
        }
    }

    #[test]
    fn a_rule_names_only_options_that_its_attributes_take() {
        for spec in OPTIONS {
            for attribute in spec.attributes {
                if let Some(need) = &spec.needs {
                    assert!(is_taken(need.option, *attribute), "{}", spec.name);
                }
                if let Some(exclusion) = &spec.excludes {
                    assert!(is_taken(exclusion.option, *attribute), "{}", spec.name);
                }
            }
        }
        for requirement in REQUIREMENTS {
            for name in requirement.one_of {
                assert!(is_taken(name, requirement.attribute), "{name}");
            }
        }
    }
}
