//! The commands that print, and need no cluster.

use std::{collections::HashMap, io::Write, path::PathBuf};

use clap::{ArgMatches, FromArgMatches};
use operator_core::{
    lease::Mode,
    plan::{Handler, Kind, Limits},
    time::rounded,
};
use serde_json::Value;

use super::commands::get;
use crate::{
    Error,
    admin::table,
    config::{Config, Namespaces, versions_by_name, webhooks},
    manifests::{self, Rollout, permissions},
    registry::{Function, Registry},
};

pub(super) fn print(text: &str) -> Result<(), Error> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(Error::Setup(format!("cannot print: {error}")))
        }
        _ => Ok(()),
    }
}

fn print_all(objects: &[Value]) -> Result<(), Error> {
    print(&objects.iter().map(manifests::yaml).collect::<Result<String, _>>()?)
}

pub(super) fn crds(mut config: Config, options: &ArgMatches) -> Result<(), Error> {
    webhooks::Flags::from_arg_matches(options).map_err(Error::setup)?.apply(&mut config.webhooks);
    if versions_by_name(&config.crds).values().any(|versions| versions.len() > 1) {
        // A CRD whose versions cannot be converted must not reach a cluster.
        Registry::new(&config)?;
    }
    for crd in manifests::crds(&config)? {
        let yaml = manifests::yaml(&crd.value)?;
        let Some(folder) = get::<PathBuf>(options, "dir") else {
            print(&yaml)?;
            continue;
        };
        let file = folder.join(format!("{}.yaml", crd.name));
        let written = std::fs::create_dir_all(folder).and_then(|()| std::fs::write(&file, yaml));
        written.map_err(|error| Error::Setup(format!("cannot write {}: {error}", file.display())))?;
    }
    Ok(())
}

fn access(config: &Config, registry: &Registry) -> Result<Vec<Value>, Error> {
    let namespace = config.printed_namespace();
    // Roles cannot be printed for namespaces that are yet to come.
    let scope = config.namespaces.fixed().unwrap_or(Namespaces::All);
    let permissions = permissions::needed(config, registry, namespace, &scope, &HashMap::new())?;
    permissions.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
    Ok(manifests::access(&registry.name, namespace, &permissions))
}

pub(super) fn rbac(config: &Config) -> Result<(), Error> {
    print_all(&access(config, &Registry::new(config)?)?)
}

pub(super) fn manifests(
    mut config: Config,
    options: &ArgMatches,
    mut arguments: Vec<String>,
) -> Result<(), Error> {
    if config.take_over {
        return Err(Error::setup("--take-over is for a local run; leave it out here"));
    }
    // Even a single replica needs an election, since old and new pods overlap in a rolling update.
    if config.election.is_none() {
        config.election = Some(Mode::Leader);
        arguments.push(Mode::Leader.to_string());
    }
    let registry = Registry::new(&config)?;
    let image = get(options, "image").cloned().unwrap_or_default();
    let replicas = get(options, "replicas").copied().unwrap_or_default();
    let workload = manifests::workload(&registry, &config, &Rollout { image, replicas, arguments })?;
    print_all(&[manifests::crd_values(&config)?, access(&config, &registry)?, workload].concat())
}

pub(super) fn handlers(config: &Config) -> Result<(), Error> {
    let registry = Registry::new(config)?;
    let row = |Function { registration, handler: Handler { key, filter, limits, .. }, .. }: &Function| {
        let resource = registration.subject.as_ref().map(|(id, _)| format!("{id}/{}", id.version));
        let Limits { concurrency, rate, debounce } = *limits;
        let options = [
            ("labels", Some(filter.labels.to_string())),
            ("annotations", Some(filter.annotations.to_string())),
            ("fields", Some(filter.field_selector.to_string())),
            ("concurrency", concurrency.map(|most| most.to_string())),
            ("rate", rate.map(|rate| rate.to_string())),
            ("debounce", debounce.map(|quiet| rounded(quiet).to_string())),
        ];
        let given = options.into_iter().filter_map(|(name, value)| {
            value.filter(|value| !value.is_empty()).map(|value| format!("{name}: {value}"))
        });
        let flags = [("when", filter.when), ("plannable", registration.options.plannable == Some(true))];
        let flags = flags.into_iter().filter(|(_, is_set)| *is_set).map(|(name, _)| name.into());
        let filters: Vec<_> = given.chain(flags).collect();
        let (_, file, line) = registration.place;
        [resource.unwrap_or_default(), key.to_string(), filters.join("; "), format!("{file}:{line}")]
    };
    let written_by_users =
        registry.functions().filter(|function| !matches!(function.handler.kind, Kind::Sweep));
    print(&table::render(["RESOURCE", "HANDLER", "FILTER", "SOURCE"], written_by_users.map(row).collect()))
}
