//! The options of a handler that a program can set at start-up, instead of in the attribute.
//!
//! They are checked against the same table as the attributes, `operator_core::syntax::option`. So
//! `.configure` accepts an option exactly where the attribute would. `registry/configure.rs`
//! applies them.

use std::time::Duration;

use operator_core::{
    planner::Errors,
    syntax::{
        attribute::Attribute,
        option::{OptionSpec, ValueKind},
    },
};

/// Defines `HandlerOptions` from lines of the form `name: parameter's type => field's type`. Each
/// line gives a field and a setter, and its name must be that of an option in
/// `operator_core::syntax::option`.
macro_rules! handler_options {
    ($($(#[$doc:meta])* $name:ident: $parameter:ty => $field:ty,)*) => {
        /// Overrides for one handler's options; see
        /// [`Operator::configure`](crate::Operator::configure). Each method is named after the
        /// attribute's option.
        #[derive(Clone, Debug, Default)]
        #[must_use]
        pub struct HandlerOptions {
            $(pub(crate) $name: Option<$field>,)*
        }

        impl HandlerOptions {
            $(
                $(#[$doc])*
                pub fn $name(self, $name: $parameter) -> Self {
                    Self { $name: Some($name.into()), ..self }
                }
            )*

            /// The options that are set.
            fn given(&self) -> Vec<Given> {
                let mut given = Vec::new();
                $(if let Some(value) = &self.$name {
                    given.push(Given { name: stringify!($name), is_zero: value.counts_as_zero() });
                })*
                given
            }

            /// A copy without the options that `attribute` does not take.
            pub(crate) fn taken_by(&self, attribute: Attribute) -> Self {
                let mut taken = Self::default();
                $(if takes(attribute, stringify!($name)) {
                    taken.$name.clone_from(&self.$name);
                })*
                taken
            }
        }
    };
}

handler_options! {
    /// Replaces the label selector.
    labels: impl Into<String> => String,
    /// Replaces the annotation selector.
    annotations: impl Into<String> => String,
    /// Replaces the field selector.
    fields: impl Into<String> => String,
    /// Allows this many attempts after the first.
    retries: u32 => u32,
    /// Sets the first wait between attempts.
    backoff: Duration => Duration,
    /// Limits the time of one attempt.
    timeout: Duration => Duration,
    /// Limits the time of all attempts together.
    deadline: Duration => Duration,
    /// Says what an ordinary error leads to.
    errors: Errors => Errors,
    /// Allows this many calls at once.
    concurrency: u32 => u32,
    /// Allows this many calls to start in a period, like `"10/s"`.
    rate: impl Into<String> => String,
    /// Delays a run until nothing has changed for this long.
    debounce: Duration => Duration,
    /// Makes a timer tick at this interval.
    interval: Duration => Duration,
    /// Makes a timer tick as this cron expression says.
    cron: impl Into<String> => String,
    /// Delays a timer's first tick or a daemon's start.
    initial_delay: Duration => Duration,
    /// Makes a timer wait until the object has been unchanged this long.
    idle: Duration => Duration,
    /// Sets how long a daemon or a source may take to stop.
    grace: Duration => Duration,
}

/// An option that is set, with what the checks need to know about its value.
struct Given {
    name: &'static str,
    is_zero: bool,
}

impl HandlerOptions {
    /// Checks the options for one `.configure`, which names handlers with these attributes. Texts
    /// such as selectors are checked later, when they are parsed.
    pub(crate) fn check(&self, attributes: &[Attribute]) -> Result<(), String> {
        let given = self.given();
        for option in &given {
            let name = option.name;
            let spec = match OptionSpec::named(name) {
                Some(spec) if attributes.iter().any(|named| spec.is_taken_by(*named)) => spec,
                _ => return Err(format!("that handler has no `{name}`")),
            };
            if option.is_zero && spec.kind == ValueKind::PositiveDuration {
                return Err(format!("`{name}` must be at least 1ms"));
            }
            if option.is_zero && spec.kind == ValueKind::PositiveCount {
                return Err(format!("`{name}` must be at least 1"));
            }
            if let Some(exclusion) = &spec.excludes
                && given.iter().any(|other| other.name == exclusion.option)
            {
                return Err(format!("{}, not both", exclusion.reason));
            }
        }
        Ok(())
    }
}

fn takes(attribute: Attribute, option: &str) -> bool {
    OptionSpec::named(option).is_some_and(|spec| spec.is_taken_by(attribute))
}

/// The type of an option's value.
trait OptionValue {
    /// Whether the value is too small for an option that must be positive.
    fn counts_as_zero(&self) -> bool {
        false
    }
}

impl OptionValue for String {}

impl OptionValue for Errors {}

impl OptionValue for u32 {
    fn counts_as_zero(&self) -> bool {
        *self == 0
    }
}

impl OptionValue for Duration {
    /// The planner counts time in whole milliseconds.
    fn counts_as_zero(&self) -> bool {
        self.as_millis() == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn no_options() -> HandlerOptions {
        HandlerOptions::default()
    }

    #[test]
    fn an_option_that_the_attribute_would_refuse_is_refused() {
        for (options, attribute, name) in [
            (no_options().interval(SECOND), Attribute::Create, "interval"),
            (no_options().timeout(SECOND), Attribute::Daemon, "timeout"),
            (no_options().deadline(SECOND), Attribute::Event, "deadline"),
            (no_options().errors(Errors::Ignore), Attribute::Validate, "errors"),
            (no_options().labels("app=db"), Attribute::Startup, "labels"),
        ] {
            assert_eq!(options.check(&[attribute]), Err(format!("that handler has no `{name}`")));
        }
    }

    #[test]
    fn each_of_stacked_attributes_gets_only_the_options_that_it_takes() {
        let options = no_options().timeout(SECOND).grace(SECOND);
        assert_eq!(options.check(&[Attribute::Create, Attribute::Daemon]), Ok(()));
        let create = options.taken_by(Attribute::Create);
        assert_eq!((create.timeout, create.grace), (Some(SECOND), None));
        let daemon = options.taken_by(Attribute::Daemon);
        assert_eq!((daemon.timeout, daemon.grace), (None, Some(SECOND)));
    }

    #[test]
    fn zero_is_refused_only_where_a_value_must_be_positive() {
        let timer = [Attribute::Timer];
        assert_eq!(no_options().retries(0).idle(Duration::ZERO).check(&timer), Ok(()));
        assert_eq!(
            no_options().concurrency(0).check(&timer).unwrap_err(),
            "`concurrency` must be at least 1"
        );
        assert_eq!(
            no_options().interval(Duration::from_micros(999)).check(&timer).unwrap_err(),
            "`interval` must be at least 1ms"
        );
    }

    #[test]
    fn a_timer_cannot_be_given_an_interval_and_a_cron() {
        assert_eq!(
            no_options().interval(SECOND).cron("0 3 * * *").check(&[Attribute::Timer]).unwrap_err(),
            "a timer has an `interval` or a `cron`, not both"
        );
    }
}
