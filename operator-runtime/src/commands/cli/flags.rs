//! The flags of the `run` command, and how they change the operator's [`Config`].
//!
//! Each flag is also an `OPERATOR_*` environment variable. A typed flag wins over its variable, and
//! both win over what the *program*, the user's own crate, has set in code. A flag that is not
//! given leaves the program's setting alone, which is why most fields are an `Option` and name
//! their default only in the help.

use std::{cmp::Ordering, path::PathBuf, time::Duration};

use clap::{ArgMatches, builder::BoolishValueParser, parser::ValueSource};
use operator_core::{client::auth::Environment, syntax::schedule};

use super::logging::Format;
use crate::{
    Error, EventPolicy,
    config::{
        Address, Config, NamespaceFilter,
        webhooks::{self, WebhookMode},
    },
    net::socket_address,
};

// clap's IDs of the flags that other code looks up. An ID is the field's name, unless the field's
// attribute gives another.
pub(super) const NAMESPACE: &str = "namespace";
pub(super) const NAMESPACE_SELECTOR: &str = "namespace-selector";
pub(super) const ALL_NAMESPACES: &str = "all_namespaces";
pub(super) const LEADER_ELECT: &str = "leader_elect";
pub(super) const ADOPT_CHILDREN: &str = "adopt-children";

// The doc comment of each field is its text in `--help`.
#[derive(clap::Args)]
#[group(id = "operator-runtime")]
pub(super) struct RunFlags {
    /// Watch only this namespace, or those like 'team-*'; can be repeated
    #[arg(short, long, env = "OPERATOR_NAMESPACE", value_delimiter = ',')]
    namespace: Vec<String>,
    /// Watch only the namespaces with these labels, like team=db
    #[arg(id = NAMESPACE_SELECTOR, long = "namespace-selector")]
    #[arg(env = "OPERATOR_NAMESPACE_SELECTOR", value_name = "SELECTOR")]
    namespace_selector: Option<String>,
    /// Watch every namespace (the default)
    #[arg(short = 'A', long, env = "OPERATOR_ALL_NAMESPACES")]
    #[arg(value_parser = BoolishValueParser::new())]
    all_namespaces: bool,
    /// Use this kubeconfig instead of KUBECONFIG, ~/.kube/config or the pod's service account
    #[arg(long, env = "OPERATOR_KUBECONFIG", value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Use this context of the kubeconfig
    #[arg(long, env = "OPERATOR_CONTEXT")]
    context: Option<String>,
    /// Apply the operator's CRDs at start
    #[arg(long, env = "OPERATOR_INSTALL_CRDS", value_parser = BoolishValueParser::new())]
    install_crds: bool,
    /// Serve /healthz, /readyz and /metrics here, or "off" [default: port 8080]
    #[arg(long, env = "OPERATOR_HEALTH_ADDR")]
    #[arg(value_name = "HOST:PORT", value_parser = parse_address)]
    health_addr: Option<Address>,
    /// How log lines are written; RUST_LOG sets the level
    #[arg(long, env = "OPERATOR_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    pub(super) log_format: Format,
    /// Which Events are posted: all, warnings or none [default: warnings, and those from handlers]
    #[arg(long, env = "OPERATOR_EVENTS", value_name = "WHICH", value_parser = parse_events)]
    events: Option<EventPolicy>,
    /// How many objects are handled at once [default: 32]
    #[arg(long, env = "OPERATOR_CONCURRENCY", value_name = "N")]
    concurrency: Option<usize>,
    /// Exit when a watch has kept failing this long, or "never" [default: 5m]
    #[arg(long, env = "OPERATOR_GIVE_UP_AFTER")]
    #[arg(value_name = "DURATION", value_parser = parse_limit)]
    give_up_after: Option<Limit>,
    /// How long running handlers get at shutdown [default: 25s]
    #[arg(long, env = "OPERATOR_GRACE_PERIOD")]
    #[arg(value_name = "DURATION", value_parser = schedule::duration)]
    grace_period: Option<Duration>,
    /// Handle objects only while holding a Lease; the other replicas stand by [default: true in a
    /// pod]
    #[arg(long, env = "OPERATOR_LEADER_ELECT", value_parser = BoolishValueParser::new())]
    #[arg(value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true")]
    leader_elect: Option<bool>,
    /// Split the objects into this many shards, which the replicas share
    #[arg(long, env = "OPERATOR_SHARDS", value_name = "N")]
    shards: Option<u32>,
    /// Have the deployed replicas stand by until this run ends
    #[arg(id = "take-over", long = "take-over", env = "OPERATOR_TAKE_OVER")]
    #[arg(value_parser = BoolishValueParser::new())]
    take_over: bool,
    /// How long the other replicas wait for one that has gone silent [default: 15s]
    #[arg(long, env = "OPERATOR_LEASE_DURATION")]
    #[arg(value_name = "DURATION", value_parser = schedule::duration)]
    lease_duration: Option<Duration>,
    /// How many paced workloads may restart at once without being asked to [default: 3]
    #[arg(id = "restarts-at-once", long = "restarts-at-once")]
    #[arg(env = "OPERATOR_RESTARTS_AT_ONCE", value_name = "N")]
    restarts_at_once: Option<usize>,
    /// Halt the rollout if such a restart makes no progress for this long [default: 10m]
    #[arg(id = "restart-timeout", long = "restart-timeout", env = "OPERATOR_RESTART_TIMEOUT")]
    #[arg(value_name = "DURATION", value_parser = schedule::duration)]
    restart_timeout: Option<Duration>,
    /// Where the operator itself lives: its Leases, ServiceAccount and Service [default: the pod's
    /// or the context's; in YAML, "default"]
    #[arg(long, env = "OPERATOR_OWN_NAMESPACE", value_name = "NAMESPACE")]
    own_namespace: Option<String>,
    /// Take objects over from a kopf operator that has been stopped; with `inspect`, preview that
    #[arg(long, env = "OPERATOR_ADOPT_KOPF", value_parser = BoolishValueParser::new())]
    adopt_kopf: bool,
    /// Take as children the unmarked objects that a handled object controls; with `inspect`,
    /// preview that
    #[arg(id = ADOPT_CHILDREN, long = "adopt-children", env = "OPERATOR_ADOPT_CHILDREN")]
    #[arg(value_parser = BoolishValueParser::new())]
    adopt_children: bool,
    /// Who registers the webhooks [default: managed]
    #[arg(id = "webhook-mode", long = "webhooks", env = "OPERATOR_WEBHOOKS", value_name = "MODE")]
    webhook_mode: Option<WebhookMode>,
    #[command(flatten)]
    webhooks: webhooks::Flags,
}

/// The value of `--give-up-after`.
#[derive(Clone, Copy)]
enum Limit {
    Never,
    After(Duration),
}

fn parse_limit(text: &str) -> Result<Limit, String> {
    if text == "never" {
        return Ok(Limit::Never);
    }
    schedule::duration(text).map(Limit::After).map_err(|why| format!("{why}, or \"never\""))
}

fn parse_events(text: &str) -> Result<EventPolicy, &'static str> {
    match text {
        "all" => Ok(EventPolicy::All),
        "warnings" => Ok(EventPolicy::Warnings),
        "none" => Ok(EventPolicy::None),
        _ => Err("write all, warnings or none"),
    }
}

fn parse_address(text: &str) -> Result<Address, &'static str> {
    if text == "off" {
        return Ok(Address::Off);
    }
    socket_address(text).map(Address::Given)
}

/// Where a flag's value comes from. If two flags contradict each other, the greater origin wins: a
/// typed `-A` overrides `OPERATOR_NAMESPACE`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Origin {
    NotGiven,
    Variable,
    Typed,
}

impl Origin {
    pub(super) fn of(matches: &ArgMatches, id: &str) -> Self {
        match matches.value_source(id) {
            Some(ValueSource::CommandLine) => Self::Typed,
            Some(ValueSource::EnvVariable) => Self::Variable,
            _ => Self::NotGiven,
        }
    }
}

impl RunFlags {
    /// Changes `config` by the flags that were given, and returns where to look for credentials.
    /// `matches` is what these flags were parsed from.
    pub(super) fn apply(
        self,
        config: &mut Config,
        matches: &ArgMatches,
    ) -> Result<Environment, Error> {
        self.apply_namespace_names(config, matches)?;
        self.apply_namespace_selector(config, matches)?;
        self.apply_election(config);
        self.apply_limits(config);
        self.apply_adoption(config);

        self.webhooks.apply(&mut config.webhooks);
        config.webhooks.mode = self.webhook_mode.unwrap_or_default();
        // If a developer runs `--take-over` without `--webhook-url`, the API server cannot reach
        // the local run. The run would register its webhooks with the Service of the deployed
        // replicas, so its webhooks are turned off instead.
        if self.take_over
            && config.webhooks.mode == WebhookMode::Managed
            && config.webhooks.webhook_url.is_none()
        {
            config.webhooks.mode = WebhookMode::Off;
        }

        if self.install_crds {
            config.install_crds = true;
        }
        if let Some(namespace) = non_empty(self.own_namespace) {
            config.own_namespace = Some(namespace);
        }
        if let Some(events) = self.events {
            config.events = events;
        }
        if let Some(address) = self.health_addr {
            config.health = address;
        } else if config.health == Address::Off {
            // `Config` starts with the health server off, which suits an operator that is embedded
            // in another program. Here the operator is the whole program, so the server is on.
            config.health = Address::Default;
        }
        let context = non_empty(self.context);
        Ok(Environment { kubeconfig: self.kubeconfig, context, ..Environment::of_process() })
    }

    /// Applies `--namespace` or `--all-namespaces`, whichever has the greater [`Origin`].
    fn apply_namespace_names(
        &self,
        config: &mut Config,
        matches: &ArgMatches,
    ) -> Result<(), Error> {
        let mut origin = Origin::of(matches, NAMESPACE);
        let mut names: Vec<_> = self.namespace.iter().map(|name| name.trim().to_owned()).collect();
        // Templates often produce an empty variable, so an empty name in the variable is ignored.
        // An empty name that was typed stays, so that `Config::check` reports the mistake.
        if origin != Origin::Typed {
            names.retain(|name| !name.is_empty());
        }
        if names.is_empty() {
            origin = Origin::NotGiven;
        }
        match origin.cmp(&self.origin_of_all_namespaces(matches)) {
            Ordering::Greater => config.namespaces.names = names,
            Ordering::Less => config.namespaces = NamespaceFilter::default(),
            Ordering::Equal if origin == Origin::NotGiven => {}
            Ordering::Equal => {
                return Err(Error::setup(
                    "--namespace and --all-namespaces contradict each other; keep one",
                ));
            }
        }
        Ok(())
    }

    /// Applies `--namespace-selector`, unless `--all-namespaces` has a greater [`Origin`].
    fn apply_namespace_selector(
        &self,
        config: &mut Config,
        matches: &ArgMatches,
    ) -> Result<(), Error> {
        let Some(selector) = &self.namespace_selector else {
            return Ok(());
        };
        let origin = Origin::of(matches, NAMESPACE_SELECTOR);
        let is_empty = selector.trim().is_empty();
        // An empty variable is ignored. An empty flag is most likely an unset shell variable, and
        // would widen the operator's reach to every namespace.
        if is_empty && origin == Origin::Typed {
            return Err(Error::setup(
                "--namespace-selector is empty; give labels like team=db, or leave it out for all \
                 namespaces",
            ));
        }
        if !is_empty && origin >= self.origin_of_all_namespaces(matches) {
            config.namespaces.selector = selector.clone();
        }
        Ok(())
    }

    /// Where `--all-namespaces` comes from. `OPERATOR_ALL_NAMESPACES=false` counts as not given.
    fn origin_of_all_namespaces(&self, matches: &ArgMatches) -> Origin {
        if self.all_namespaces { Origin::of(matches, ALL_NAMESPACES) } else { Origin::NotGiven }
    }

    fn apply_election(&self, config: &mut Config) {
        if let Some(is_on) = self.leader_elect {
            config.set_leader_elect(is_on);
        }
        if let Some(count) = self.shards {
            config.set_shards(count);
        }
        if let Some(duration) = self.lease_duration {
            config.lease_duration = duration;
        }
        config.take_over = self.take_over;
    }

    fn apply_limits(&self, config: &mut Config) {
        if let Some(concurrency) = self.concurrency {
            config.concurrency = concurrency;
        }
        match self.give_up_after {
            Some(Limit::After(duration)) => config.give_up_after = Some(duration),
            Some(Limit::Never) => config.give_up_after = None,
            None => {}
        }
        if let Some(duration) = self.grace_period {
            config.grace_period = duration;
        }
        if let Some(count) = self.restarts_at_once {
            config.restarts_at_once = count;
        }
        if let Some(timeout) = self.restart_timeout {
            config.restart_timeout = timeout;
        }
    }

    fn apply_adoption(&self, config: &mut Config) {
        if self.adopt_children {
            config.adopt_children = true;
        }
        // If the program has described the kopf operator in code, that description stays.
        if self.adopt_kopf && config.kopf.is_none() {
            config.kopf = Some(Default::default());
        }
    }
}

/// Turns an empty value into `None`. Templates often produce an empty variable.
fn non_empty(value: Option<String>) -> Option<String> {
    value.filter(|text| !text.is_empty())
}
