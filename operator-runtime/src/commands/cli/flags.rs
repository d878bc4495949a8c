//! The flags of the `run` command. Each is also an `OPERATOR_*` variable.

use std::{path::PathBuf, time::Duration};

use clap::{ArgMatches, builder::BoolishValueParser, parser::ValueSource};
use operator_core::{client::auth::Environment, stored::lease::Mode, syntax::schedule};

use super::logging::Format;
use crate::{
    Error, EventPolicy,
    config::{
        Address, Config,
        webhooks::{self, WebhookMode},
    },
    net::socket_address,
};

pub(super) const ADOPT_CHILDREN: &str = "adopt-children";
pub(super) const NAMESPACE_SELECTOR: &str = "namespace-selector";

#[derive(clap::Args)]
#[group(id = "operator-runtime")]
pub(super) struct RunFlags {
    /// Watch only this namespace, or those like 'team-*'; can be repeated
    #[arg(short, long, env = "OPERATOR_NAMESPACE", value_delimiter = ',')]
    namespace: Vec<String>,
    /// Watch only the namespaces with these labels, like team=db
    #[arg(id = NAMESPACE_SELECTOR, long = "namespace-selector", env = "OPERATOR_NAMESPACE_SELECTOR", value_name = "SELECTOR")]
    namespace_selector: Option<String>,
    /// Watch every namespace (the default)
    #[arg(short = 'A', long, env = "OPERATOR_ALL_NAMESPACES", value_parser = BoolishValueParser::new())]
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
    #[arg(long, env = "OPERATOR_HEALTH_ADDR", value_name = "HOST:PORT", value_parser = address)]
    health_addr: Option<Address>,
    /// How log lines are written; RUST_LOG sets the level
    #[arg(long, env = "OPERATOR_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    pub(super) log_format: Format,
    /// Which Events are posted: all, warnings or none [default: warnings, and those from handlers]
    #[arg(long, env = "OPERATOR_EVENTS", value_name = "WHICH", value_parser = events)]
    events: Option<EventPolicy>,
    /// How many objects are handled at once [default: 32]
    #[arg(long, env = "OPERATOR_CONCURRENCY", value_name = "N")]
    concurrency: Option<usize>,
    /// Exit when a watch has kept failing this long, or "never" [default: 5m]
    #[arg(long, env = "OPERATOR_GIVE_UP_AFTER", value_name = "DURATION", value_parser = limit)]
    give_up_after: Option<Limit>,
    /// How long running handlers get at shutdown [default: 25s]
    #[arg(long, env = "OPERATOR_GRACE_PERIOD", value_name = "DURATION", value_parser = schedule::duration)]
    grace_period: Option<Duration>,
    /// Handle objects only while holding a Lease; the other replicas stand by
    #[arg(long, env = "OPERATOR_LEADER_ELECT", value_parser = BoolishValueParser::new())]
    leader_elect: bool,
    /// Split the objects into this many shards, which the replicas share
    #[arg(long, env = "OPERATOR_SHARDS", value_name = "N")]
    shards: Option<u32>,
    /// Have the deployed replicas stand by until this run ends
    #[arg(id = "take-over", long = "take-over", env = "OPERATOR_TAKE_OVER")]
    #[arg(value_parser = BoolishValueParser::new())]
    take_over: bool,
    /// How long the other replicas wait for one that has gone silent [default: 15s]
    #[arg(long, env = "OPERATOR_LEASE_DURATION", value_name = "DURATION", value_parser = schedule::duration)]
    lease_duration: Option<Duration>,
    /// Where the operator itself lives: its Leases, ServiceAccount and Service [default: the pod's
    /// or the context's; in YAML, "default"]
    #[arg(long, env = "OPERATOR_OWN_NAMESPACE", value_name = "NAMESPACE")]
    own_namespace: Option<String>,
    /// Take objects over from a kopf operator that has been stopped; with `inspect`, preview that
    #[arg(long, env = "OPERATOR_ADOPT_KOPF", value_parser = BoolishValueParser::new())]
    adopt_kopf: bool,
    /// Take as children the unmarked objects that a handled object controls; with `inspect`,
    /// preview that
    #[arg(id = ADOPT_CHILDREN, long = "adopt-children", env = "OPERATOR_ADOPT_CHILDREN", value_parser = BoolishValueParser::new())]
    adopt_children: bool,
    /// Who registers the webhooks [default: managed]
    #[arg(id = "webhook-mode", long = "webhooks", env = "OPERATOR_WEBHOOKS", value_name = "MODE")]
    webhook_mode: Option<WebhookMode>,
    #[command(flatten)]
    webhooks: webhooks::Flags,
}

#[derive(Clone, Copy)]
struct Limit(Option<Duration>);

fn limit(text: &str) -> Result<Limit, String> {
    if text == "never" {
        return Ok(Limit(None));
    }
    schedule::duration(text)
        .map(|limit| Limit(Some(limit)))
        .map_err(|why| format!("{why}, or \"never\""))
}

fn events(text: &str) -> Result<EventPolicy, &'static str> {
    match text {
        "all" => Ok(EventPolicy::All),
        "warnings" => Ok(EventPolicy::Warnings),
        "none" => Ok(EventPolicy::None),
        _ => Err("write all, warnings or none"),
    }
}

fn address(text: &str) -> Result<Address, &'static str> {
    if text == "off" {
        return Ok(Address::Off);
    }
    socket_address(text).map(Address::Given)
}

impl RunFlags {
    pub(super) fn apply(
        mut self,
        config: &mut Config,
        matches: &ArgMatches,
    ) -> Result<Environment, Error> {
        self.namespace.iter_mut().for_each(|namespace| *namespace = namespace.trim().into());
        // Ignore an empty variable, which templates often produce. Keep an empty flag, so that it
        // is reported.
        self.namespace.retain(|namespace| {
            !namespace.is_empty()
                || matches.value_source("namespace") == Some(ValueSource::CommandLine)
        });
        let (some, all) = (!self.namespace.is_empty(), self.all_namespaces);
        let strength = |given: bool, id| matches.value_source(id).filter(|_| given);
        match strength(some, "namespace").cmp(&strength(all, "all_namespaces")) {
            std::cmp::Ordering::Greater => config.namespaces.names = self.namespace,
            std::cmp::Ordering::Less => config.namespaces = Default::default(),
            std::cmp::Ordering::Equal if all => {
                return Err(Error::setup(
                    "--namespace and --all-namespaces contradict each other; keep one",
                ));
            }
            std::cmp::Ordering::Equal => {}
        }
        let is_typed = matches.value_source(NAMESPACE_SELECTOR) == Some(ValueSource::CommandLine);
        if is_typed
            && self.namespace_selector.as_ref().is_some_and(|selector| selector.trim().is_empty())
        {
            return Err(Error::setup(
                "--namespace-selector is empty; give labels like team=db, or leave it out for all \
                 namespaces",
            ));
        }
        let selector = self.namespace_selector.filter(|selector| !selector.trim().is_empty());
        if strength(selector.is_some(), NAMESPACE_SELECTOR) >= strength(all, "all_namespaces")
            && let Some(selector) = selector
        {
            config.namespaces.selector = selector;
        }
        self.webhooks.apply(&mut config.webhooks);
        config.webhooks.mode = match self.webhook_mode.unwrap_or_default() {
            // It would otherwise register its own webhooks for the deployed replicas' Service.
            WebhookMode::Managed if self.take_over && config.webhooks.webhook_url.is_none() => {
                WebhookMode::Off
            }
            mode => mode,
        };
        config.install_crds |= self.install_crds;
        config.take_over = self.take_over;
        config.adopt_children |= self.adopt_children;
        config.election = self
            .shards
            .map(Mode::Shards)
            .or(config.election)
            .or(self.leader_elect.then_some(Mode::Leader));
        config.lease_duration = self.lease_duration.unwrap_or(config.lease_duration);
        config.own_namespace =
            self.own_namespace.filter(|name| !name.is_empty()).or(config.own_namespace.take());
        config.kopf = config.kopf.take().or(self.adopt_kopf.then(Default::default));
        let configured =
            if config.health == Address::Off { Address::Default } else { config.health };
        config.health = self.health_addr.unwrap_or(configured);
        config.events = self.events.unwrap_or(config.events);
        config.concurrency = self.concurrency.unwrap_or(config.concurrency);
        config.give_up_after = self.give_up_after.map_or(config.give_up_after, |limit| limit.0);
        config.grace_period = self.grace_period.unwrap_or(config.grace_period);
        let context = self.context.filter(|name| !name.is_empty());
        Ok(Environment { kubeconfig: self.kubeconfig, context, ..Environment::of_process() })
    }
}
