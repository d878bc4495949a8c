//! The commands that generate YAML and need no cluster: `crds`, `rbac`, `manifests` and `chart`.
//!
//! `commands::manifests` generates the objects. This module reads the arguments, and prints the
//! objects on stdout or writes them into the folder `--dir`. Warnings go to stderr, so that stdout
//! can be piped into kubectl.

use std::{
    io::{ErrorKind, Write},
    process::ExitCode,
};

use clap::FromArgMatches;
use operator_core::stored::lease::Mode;
use serde_json::Value;

use super::{
    arguments::Arguments,
    breaking,
    exit_code::NEEDS_ATTENTION,
    folder::{Folder, Leftovers, Update},
    parser::crate_version,
};
use crate::{
    Error,
    commands::manifests::{self, CERT_DIR, Files, Installation, Rollout, chart::Descriptions},
    config::{
        Config, versions_by_name,
        webhooks::{self, WebhookMode},
    },
    registry::Registry,
};

/// The command `crds`. With `--dir`, it refuses to write a change that could lose stored data,
/// unless `--allow-breaking` is given.
pub(super) fn crds(mut config: Config, arguments: Arguments<'_>) -> Result<ExitCode, Error> {
    let webhook_flags = webhooks::Flags::from_arg_matches(arguments.matches);
    webhook_flags.map_err(Error::setup)?.apply(&mut config.webhooks);
    if let Some(namespace) = arguments.text("own-namespace") {
        config.own_namespace = Some(namespace.to_owned());
    }
    // A CRD whose versions cannot be converted must not reach a cluster. Building the registry
    // checks that the `on::convert` handlers are complete.
    if versions_by_name(&config.crds).values().any(|versions| versions.len() > 1) {
        Registry::new(&config)?;
    }
    let crds = manifests::crds(&config)?;
    let Some(path) = arguments.folder() else {
        return print_objects(crds.iter().map(|crd| &crd.value));
    };
    let mut files = Files::new();
    for crd in &crds {
        files.insert(breaking::file_name(crd), manifests::yaml(&crd.value)?);
    }
    // The file of a CRD that the operator no longer has stays in the folder. If that file were
    // removed, a GitOps tool would delete the CRD and every object of its kind.
    let writer = format!("`crds` of {}", config.name);
    let folder = Folder { path, writer, leftovers: Leftovers::Keep };
    let updates = folder.needed_updates(&files)?;

    let comparison = breaking::compare(path, &crds)?;
    warn(&comparison.warnings);
    if !comparison.breaking.is_empty() && !arguments.is_set("allow-breaking") {
        for change in &comparison.breaking {
            eprintln!("{change}");
        }
        eprintln!(
            "Stored objects could lose data or become invalid, so nothing was written. If no \
             cluster has such objects, write the files with --allow-breaking."
        );
        return Ok(ExitCode::from(NEEDS_ATTENTION));
    }
    apply_or_check(arguments, &folder, &updates)
}

pub(super) fn rbac(config: &Config) -> Result<ExitCode, Error> {
    let (objects, warnings) = manifests::access(config, &Registry::new(config)?)?;
    warn(&warnings);
    print_objects(&objects)
}

/// The command `manifests`. `given_flags` become the arguments of the operator's container.
pub(super) fn manifests(
    mut config: Config,
    arguments: Arguments<'_>,
    given_flags: Vec<String>,
) -> Result<ExitCode, Error> {
    let rollout = prepare_rollout(&mut config, arguments, given_flags)?;
    let installation = Installation::new(&config, &Registry::new(&config)?, &rollout)?;
    warn(&installation.warnings);
    if arguments.folder().is_none() {
        return print_objects(installation.objects());
    }
    let files = manifests::kustomization(&installation)?;
    write_folder(arguments, format!("`manifests` of {}", config.name), Leftovers::Remove, &files)
}

/// The command `chart`. `given_flags` become the arguments of the operator's container.
pub(super) fn chart(
    mut config: Config,
    arguments: Arguments<'_>,
    given_flags: Vec<String>,
) -> Result<ExitCode, Error> {
    if config.install_crds {
        return Err(Error::setup(
            "Helm installs a chart's CRDs, and the operator would fight it; leave out \
             --install-crds",
        ));
    }
    let rollout = prepare_rollout(&mut config, arguments, given_flags)?;
    let registry = Registry::new(&config)?;
    let writer = format!("`chart` of {}", config.name);
    let version = crate_version().unwrap_or("0.0.0");
    let descriptions = if arguments.is_set("no-descriptions") {
        Descriptions::Removed
    } else {
        Descriptions::Kept
    };
    let (files, warnings) =
        manifests::chart::files(config, &registry, &rollout, version, descriptions)?;
    warn(&warnings);
    write_folder(arguments, writer, Leftovers::Remove, &files)
}

/// Reads how the operator is to be deployed. A setting that a pod always needs is added to both
/// `config` and the container's flags, so that the generated RBAC fits the generated Deployment.
fn prepare_rollout(
    config: &mut Config,
    arguments: Arguments<'_>,
    mut container_flags: Vec<String>,
) -> Result<Rollout, Error> {
    if config.take_over {
        return Err(Error::setup("--take-over is for a local run; leave it out here"));
    }
    let service_monitor = arguments.is_set("service-monitor");
    if service_monitor && !cfg!(feature = "metrics") {
        return Err(Error::setup(
            "--service-monitor needs the `metrics` feature of operator-runtime",
        ));
    }
    // Leader election is the default in a pod. The flag `--leader-elect` is added all the same, so
    // that a reader of the manifest sees that there is an election.
    if config.election_is_default {
        container_flags.push(Mode::Leader.to_string());
    }
    // With static webhooks, cert-manager's Secret is mounted into the pod.
    let webhooks = &mut config.webhooks;
    if cfg!(feature = "webhooks")
        && webhooks.mode == WebhookMode::Static
        && webhooks.webhook_cert_dir.is_none()
    {
        webhooks.webhook_cert_dir = Some(CERT_DIR.into());
        container_flags.push(format!("--webhook-cert-dir={CERT_DIR}"));
    }
    let image = arguments.text("image").ok_or_else(|| Error::setup("give --image"))?;
    Ok(Rollout {
        image: image.to_owned(),
        replicas: replicas(config, arguments)?,
        arguments: container_flags,
        no_run_as_user: arguments.is_set("no-run-as-user"),
        service_monitor,
        prometheus_rule: arguments.is_set("prometheus-rule"),
    })
}

fn replicas(config: &Config, arguments: Arguments<'_>) -> Result<u16, Error> {
    let has_election = config.election.is_some();
    match arguments.get::<u16>("replicas").copied() {
        Some(count) if count > 1 && !has_election => Err(Error::Setup(format!(
            "without an election, each of {count} replicas would handle every object; leave out \
             --replicas, or pass --leader-elect"
        ))),
        Some(count) => Ok(count),
        None if has_election => Ok(2),
        None => Ok(1),
    }
}

/// Brings the folder `--dir` up to date. With `--check`, it only says which files are out of date.
/// `writer` names the command and the operator in the comment at the top of each file.
fn write_folder(
    arguments: Arguments<'_>,
    writer: String,
    leftovers: Leftovers,
    files: &Files,
) -> Result<ExitCode, Error> {
    let path = arguments.folder().ok_or_else(|| Error::setup("give --dir"))?;
    let folder = Folder { path, writer, leftovers };
    apply_or_check(arguments, &folder, &folder.needed_updates(files)?)
}

/// Makes the `updates`. With `--check`, it only names the files that are out of date, and returns
/// the exit code 3 if there are any.
fn apply_or_check(
    arguments: Arguments<'_>,
    folder: &Folder<'_>,
    updates: &[Update],
) -> Result<ExitCode, Error> {
    if !arguments.is_set("check") {
        folder.apply(updates)?;
        return Ok(ExitCode::SUCCESS);
    }
    if updates.is_empty() {
        return Ok(ExitCode::SUCCESS);
    }
    for update in updates {
        eprintln!("{} is not up to date", folder.path.join(update.name()).display());
    }
    eprintln!("Run this again without --check.");
    Ok(ExitCode::from(NEEDS_ATTENTION))
}

/// Prints the objects as one stream of YAML documents.
fn print_objects<'a>(objects: impl IntoIterator<Item = &'a Value>) -> Result<ExitCode, Error> {
    let mut text = String::new();
    for object in objects {
        text += &manifests::yaml(object)?;
    }
    print(&text)?;
    Ok(ExitCode::SUCCESS)
}

/// Prints on stdout. A reader that stops early, as `head` does, is no error.
pub(super) fn print(text: &str) -> Result<(), Error> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Ok(()) => Ok(()),
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        Err(error) => Err(Error::io("print", error)),
    }
}

fn warn(warnings: &[String]) {
    for warning in warnings {
        eprintln!("warning: {warning}");
    }
}
