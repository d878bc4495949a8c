//! The commands that print, and need no cluster.

use std::{
    io::Write,
    path::{Path, PathBuf},
    process::ExitCode,
};

use clap::{ArgMatches, FromArgMatches};
use operator_core::{
    planner::{Handler, HandlerKind, Limits},
    stored::lease::Mode,
    time::rounded,
};
use serde_json::Value;

use super::{
    commands::{NEEDS_ATTENTION, crate_version, get},
    folder::{Folder, Leftovers},
};
use crate::{
    Error,
    commands::{
        admin::table,
        manifests::{self, CERT_DIR, Files, Installation, Rollout},
    },
    config::{
        Config, versions_by_name,
        webhooks::{self, WebhookMode},
    },
    registry::{Function, Registry},
};

pub(super) fn print(text: &str) -> Result<(), Error> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(Error::io("print", error))
        }
        _ => Ok(()),
    }
}

fn is_set(options: &ArgMatches, switch: &str) -> bool {
    get(options, switch) == Some(&true)
}

fn warn(warnings: &[String]) {
    warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
}

/// The exit code, given the files that were not up to date.
fn checked(options: &ArgMatches, folder: &Path, stale: &[String]) -> ExitCode {
    if stale.is_empty() || !is_set(options, "check") {
        return ExitCode::SUCCESS;
    }
    stale.iter().for_each(|name| eprintln!("{} is not up to date", folder.join(name).display()));
    eprintln!("Run this again without --check.");
    ExitCode::from(NEEDS_ATTENTION)
}

fn write(
    options: &ArgMatches,
    writer: String,
    leftovers: Leftovers,
    files: &Files,
) -> Result<ExitCode, Error> {
    let path = get::<PathBuf>(options, "dir").ok_or_else(|| Error::setup("give --dir"))?;
    let stale = Folder { path, writer, leftovers }.update(files, is_set(options, "check"))?;
    Ok(checked(options, path, &stale))
}

fn print_all<'a>(objects: impl IntoIterator<Item = &'a Value>) -> Result<(), Error> {
    print(&objects.into_iter().map(manifests::yaml).collect::<Result<String, _>>()?)
}

pub(super) fn crds(mut config: Config, options: &ArgMatches) -> Result<ExitCode, Error> {
    webhooks::Flags::from_arg_matches(options).map_err(Error::setup)?.apply(&mut config.webhooks);
    config.own_namespace = get(options, "own-namespace").cloned().or(config.own_namespace);
    if versions_by_name(&config.crds).values().any(|versions| versions.len() > 1) {
        // A CRD whose versions cannot be converted must not reach a cluster.
        Registry::new(&config)?;
    }
    let crds = manifests::crds(&config)?;
    if get::<PathBuf>(options, "dir").is_none() {
        return print_all(crds.iter().map(|crd| &crd.value)).map(|()| ExitCode::SUCCESS);
    }
    let mut files = Files::new();
    for crd in crds {
        files.insert(format!("{}.yaml", crd.name), manifests::yaml(&crd.value)?);
    }
    // If a CRD's file went, a GitOps tool would delete the CRD and every object of its kind.
    write(options, format!("`crds` of {}", config.name), Leftovers::Keep, &files)
}

pub(super) fn rbac(config: &Config) -> Result<(), Error> {
    let (objects, warnings) = manifests::access(config, &Registry::new(config)?)?;
    warn(&warnings);
    print_all(&objects)
}

/// Adds to `config` and `arguments` what a pod always needs.
fn rollout(
    config: &mut Config,
    options: &ArgMatches,
    mut arguments: Vec<String>,
) -> Result<Rollout, Error> {
    if config.take_over {
        return Err(Error::setup("--take-over is for a local run; leave it out here"));
    }
    let service_monitor = is_set(options, "service-monitor");
    if service_monitor && !cfg!(feature = "metrics") {
        return Err(Error::setup(
            "--service-monitor needs the `metrics` feature of operator-runtime",
        ));
    }
    // Even a single replica needs an election, since old and new pods overlap in a rolling update.
    if config.election.is_none() {
        config.election = Some(Mode::Leader);
        arguments.push(Mode::Leader.to_string());
    }
    let webhooks = &mut config.webhooks;
    if cfg!(feature = "webhooks")
        && webhooks.mode == WebhookMode::Static
        && webhooks.webhook_cert_dir.is_none()
    {
        webhooks.webhook_cert_dir = Some(CERT_DIR.into());
        arguments.push(format!("--webhook-cert-dir={CERT_DIR}"));
    }
    Ok(Rollout {
        image: get(options, "image").cloned().unwrap_or_default(),
        replicas: get(options, "replicas").copied().unwrap_or_default(),
        arguments,
        no_run_as_user: is_set(options, "no-run-as-user"),
        service_monitor,
        prometheus_rule: is_set(options, "prometheus-rule"),
    })
}

pub(super) fn manifests(
    mut config: Config,
    options: &ArgMatches,
    arguments: Vec<String>,
) -> Result<ExitCode, Error> {
    let rollout = rollout(&mut config, options, arguments)?;
    let installation = Installation::new(&config, &Registry::new(&config)?, &rollout)?;
    warn(&installation.warnings);
    if get::<PathBuf>(options, "dir").is_none() {
        return print_all(installation.objects()).map(|()| ExitCode::SUCCESS);
    }
    write(
        options,
        format!("`manifests` of {}", config.name),
        Leftovers::Remove,
        &manifests::kustomization(&installation)?,
    )
}

pub(super) fn chart(
    mut config: Config,
    options: &ArgMatches,
    arguments: Vec<String>,
) -> Result<ExitCode, Error> {
    if config.install_crds {
        return Err(Error::setup(
            "Helm installs a chart's CRDs, and the operator would fight it; leave out \
             --install-crds",
        ));
    }
    let rollout = rollout(&mut config, options, arguments)?;
    let (registry, writer) = (Registry::new(&config)?, format!("`chart` of {}", config.name));
    let (files, warnings) =
        manifests::chart::files(config, &registry, &rollout, crate_version().unwrap_or("0.0.0"))?;
    warn(&warnings);
    write(options, writer, Leftovers::Remove, &files)
}

pub(super) fn handlers(config: &Config) -> Result<(), Error> {
    let registry = Registry::new(config)?;
    let row =
        |Function { registration, handler: Handler { key, filter, limits, .. }, .. }: &Function| {
            let resource =
                registration.subject.as_ref().map(|(id, _)| format!("{id}/{}", id.version));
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
            let flags = [
                ("when", filter.when),
                ("plannable", registration.options.plannable == Some(true)),
            ];
            let flags =
                flags.into_iter().filter(|(_, is_set)| *is_set).map(|(name, _)| name.into());
            let filters: Vec<_> = given.chain(flags).collect();
            let (_, file, line) = registration.place;
            [
                resource.unwrap_or_default(),
                key.to_string(),
                filters.join("; "),
                format!("{file}:{line}"),
            ]
        };
    let written_by_users = registry
        .functions()
        .filter(|function| !matches!(function.handler.kind, HandlerKind::Sweep));
    print(&table::render(
        ["RESOURCE", "HANDLER", "FILTER", "SOURCE"],
        written_by_users.map(row).collect(),
    ))
}
