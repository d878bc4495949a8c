//! The command line of an operator binary.

pub(crate) mod flags;
mod logging;
mod signals;
mod table;

use std::{io::Write, path::PathBuf, process::ExitCode};

use clap::{Arg, ArgMatches, Args, Command, FromArgMatches, value_parser};
use operator_core::plan::Handler;

use self::flags::RunFlags;
use crate::{
    Error, Operator, manifests,
    operator::Connection,
    panic,
    registry::{Blueprint, Function},
    webhook,
};

pub(crate) async fn main<Flags: Args>(
    operator: Operator,
    apply: impl FnOnce(Operator, Flags) -> Operator,
) -> ExitCode {
    panic::install_hook();
    let result = match command::<Flags>(&operator.name).map(Command::try_get_matches) {
        Err(error) => Err(error),
        Ok(Err(usage)) => return explain(&usage),
        Ok(Ok(matches)) => match matches.subcommand() {
            Some(("crds", options)) => crds(operator, options),
            Some(("handlers", _)) => handlers(&operator),
            subcommand => return run(operator, subcommand.map_or(&matches, |(_, flags)| flags), apply).await,
        },
    };
    result.map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn explain(usage: &clap::Error) -> ExitCode {
    // There is nowhere left to report a closed pipe.
    let _ = usage.print();
    ExitCode::from(if usage.use_stderr() { 2 } else { 0 })
}

fn command<Flags: Args>(name: &str) -> Result<Command, Error> {
    let (ours, theirs) = (RunFlags::augment_args(Command::new("")), Flags::augment_args(Command::new("")));
    for flag in theirs.get_arguments() {
        let same = |own: &Arg| {
            own.get_id() == flag.get_id()
                || own.get_long().is_some_and(|long| Some(long) == flag.get_long())
                || own.get_short().is_some_and(|short| Some(short) == flag.get_short())
        };
        if let Some(own) = ours.get_arguments().find(|own| same(own)) {
            return Err(Error::Setup(format!(
                "your flag `{}` clashes with --{}; rename it",
                flag.get_id(),
                own.get_long().unwrap_or_default()
            )));
        }
    }
    let with_flags = |command| RunFlags::augment_args(Flags::augment_args(command)).long_about(None);
    let folder = Arg::new("dir")
        .long("dir")
        .value_name("DIR")
        .value_parser(value_parser!(PathBuf))
        .help("Write one file for each CRD here");
    // Of the webhooks' flags, only the Service shows in a CRD.
    let crds = webhook::Flags::augment_args(Command::new("crds")).mut_args(|flag| {
        let is_irrelevant = flag.get_id() != "webhook_service";
        flag.hide(is_irrelevant)
    });
    Ok(with_flags(Command::new("operator"))
        .about(format!("The Kubernetes operator {name}. With no command, it runs."))
        .args_conflicts_with_subcommands(true)
        .subcommand_negates_reqs(true)
        .subcommand(with_flags(Command::new("run")).about("Run the operator"))
        .subcommand(crds.about("Print the CRDs as YAML").arg(folder))
        .subcommand(Command::new("handlers").about("List the handlers")))
}

async fn run<Flags: Args>(
    operator: Operator,
    matches: &ArgMatches,
    apply: impl FnOnce(Operator, Flags) -> Operator,
) -> ExitCode {
    let (ours, theirs) = match RunFlags::from_arg_matches(matches)
        .and_then(|ours| Ok((ours, Flags::from_arg_matches(matches)?)))
    {
        Ok(flags) => flags,
        Err(usage) => return explain(&usage),
    };
    logging::install(ours.log_format);
    let stop = signals::shutdown();
    let mut operator = apply(operator, theirs);
    let started = match ours.apply(&mut operator.settings, matches) {
        Ok(environment) => operator.start(Connection::Found(environment), stop).await,
        Err(error) => Err(error),
    };
    match started {
        Ok(()) => {
            tracing::info!("stopped");
            ExitCode::SUCCESS
        }
        Err(error) if tracing::enabled!(tracing::Level::ERROR) => {
            tracing::error!("{error}");
            ExitCode::FAILURE
        }
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn print(text: &str) -> Result<(), Error> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(Error::Setup(format!("cannot print: {error}")))
        }
        _ => Ok(()),
    }
}

fn crds(mut operator: Operator, options: &ArgMatches) -> Result<(), Error> {
    webhook::Flags::from_arg_matches(options).map_err(Error::setup)?.apply(&mut operator.settings.webhooks);
    if manifests::versions_by_name(&operator.crds).values().any(|versions| versions.len() > 1) {
        // A CRD whose versions cannot be converted must not reach a cluster.
        Blueprint::new(&operator)?;
    }
    let folder = options.get_one::<PathBuf>("dir");
    for crd in manifests::crds(&operator)? {
        let yaml = crd.yaml()?;
        let Some(folder) = folder else {
            print(&yaml)?;
            continue;
        };
        let file = folder.join(format!("{}.yaml", crd.name));
        let written = std::fs::create_dir_all(folder).and_then(|()| std::fs::write(&file, yaml));
        written.map_err(|error| Error::Setup(format!("cannot write {}: {error}", file.display())))?;
    }
    Ok(())
}

fn handlers(operator: &Operator) -> Result<(), Error> {
    let blueprint = Blueprint::new(operator)?;
    let row = |Function { entry, handler: Handler { key, filter, .. }, .. }: &Function| {
        let resource = entry.subject.as_ref().map(|(id, _)| format!("{id}/{}", id.version));
        let selectors = [("labels", &filter.labels), ("annotations", &filter.annotations)].into_iter();
        let selectors = selectors
            .filter(|(_, selector)| !selector.is_empty())
            .map(|(name, selector)| format!("{name}: {selector}"));
        let filters: Vec<_> = selectors.chain(filter.when.then(|| "when".into())).collect();
        [
            resource.unwrap_or_default(),
            key.to_string(),
            filters.join("; "),
            format!("{}:{}", entry.place.1, entry.place.2),
        ]
    };
    let written_by_users = blueprint
        .functions()
        .filter(|function| !matches!(function.handler.kind, operator_core::plan::Kind::Sweep));
    print(&table::render(["RESOURCE", "HANDLER", "FILTER", "SOURCE"], written_by_users.map(row).collect()))
}
