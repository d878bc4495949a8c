//! Checks, for `cargo xtask layers`, that in operator-core only `client/` does I/O. Every decision
//! in that crate can then be tested with plain values.
//!
//! The check goes by names. A glob or a rename could hide a name, as `use std as s` hides
//! `std::fs`, so such an import is refused too.

use std::collections::BTreeSet;

use super::{
    modules::Modules,
    source::{Binding, Source, Use},
};

const EXEMPT_MODULE: &str = "client";

/// Each name also stands for its companion crates, as `hyper` does for `hyper_util`.
const IO_CRATES: [&str; 5] = ["tokio", "hyper", "rustls", "tower", "reqwest"];

/// Modules that may be imported, each with those of its members that do I/O. `io` is `std::io`, and
/// `api` is `kube::api`.
const IO_MEMBERS: [(&str, &[&str]); 4] = [
    ("std", &["env", "fs", "net", "os", "process", "thread"]),
    ("io", &["pipe", "stdin", "stdout", "stderr", "Stdin", "Stdout", "Stderr"]),
    ("kube", &["client", "Client", "config", "Config", "discovery", "Discovery", "runtime", "Api"]),
    ("api", &["Api"]),
];

const PRINT_MACROS: [&str; 5] = ["print", "println", "eprint", "eprintln", "dbg"];

/// One line for each use of I/O outside the exempt module.
pub fn problems(modules: &Modules) -> BTreeSet<String> {
    let mut problems = BTreeSet::new();
    for (path, module) in modules.iter() {
        if path.first().is_some_and(|folder| folder == EXEMPT_MODULE) {
            continue;
        }
        for finding in io_in(&module.source) {
            let file = &module.file;
            problems.insert(format!("{file} {finding}, but only {EXEMPT_MODULE}/ may do I/O"));
        }
    }
    problems
}

fn io_in(source: &Source) -> Vec<String> {
    let mut findings = Vec::new();
    for item in &source.uses {
        let path = item.path.join("::");
        if is_io(&item.path) || is_print_macro(&item.path) {
            findings.push(format!("uses {path}"));
        } else if may_hide_io(item) {
            findings.push(format!("imports {path} by a glob or under another name"));
        }
    }
    for path in source.paths.iter().filter(|path| is_io(path)) {
        findings.push(format!("uses {}", path.join("::")));
    }
    for name in source.macros.iter().filter(|name| PRINT_MACROS.contains(&name.as_str())) {
        findings.push(format!("calls {name}!"));
    }
    if source.has_async {
        findings.push("has async code".to_owned());
    }
    findings
}

/// Whether `path` leads into one of the [`IO_CRATES`], or through one of the [`IO_MEMBERS`].
fn is_io(path: &[String]) -> bool {
    let Some(first) = path.first() else { return false };
    let crate_family = first.split_once('_').map_or(first.as_str(), |(family, _)| family);
    IO_CRATES.contains(&crate_family)
        || path.windows(2).any(|pair| io_members_of(&pair[0]).contains(&pair[1].as_str()))
}

fn is_print_macro(path: &[String]) -> bool {
    matches!(path, [krate, name] if krate == "std" && PRINT_MACROS.contains(&name.as_str()))
}

/// Whether `item` imports a module that has I/O members by a glob or under another name.
fn may_hide_io(item: &Use) -> bool {
    let Some(module) = item.path.last() else { return false };
    item.binding != Binding::SameName && !io_members_of(module).is_empty()
}

fn io_members_of(module: &str) -> &'static [&'static str] {
    match IO_MEMBERS.iter().find(|(name, _)| *name == module) {
        Some((_, members)) => members,
        None => &[],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOURCES_WITH_IO: &[&str] = &[
        "use tokio::sync::Mutex;",
        "use tokio_util::sync::CancellationToken;",
        "extern crate tokio as t;",
        "fn f(body: hyper::body::Incoming) {}",
        "use hyper_util::rt;",
        "use ::rustls::ClientConfig;",
        "use kube::Client;",
        "use kube::{Resource, client::Body};",
        "use kube::{Config as Settings};",
        "use kube::config::*;",
        "use kube::api::Api;",
        "use kube as k;",
        "use kube::*;",
        "use std::fs;",
        "use std::{collections::BTreeMap, fs::{self as files}};",
        "use {serde::Serialize, std::net::TcpStream};",
        "use std::{self as s};",
        "use std::*;",
        "fn f() { ::std::process::exit(1) }",
        "fn f() { let home = std::env::var(\"HOME\"); }",
        "fn f() { vec![std::thread::spawn(g)]; }",
        "use std::io; fn f() { io::stdin(); }",
        "use std::io::{Write, stdout as out};",
        "use std::io as input;",
        "use std::io::*;",
        "fn f() { std::io::stderr(); }",
        "fn f() { print!(\"a\") }",
        "fn f() { println!() }",
        "fn f() { std::eprint!(\"a\") }",
        "fn f() { eprintln!() }",
        "fn f() { dbg!(1); }",
        "use std::println as say;",
        "async fn f() {}",
        "fn f() -> impl Future { async {} }",
        "macro_rules! wait { ($future:expr) => { $future.await } }",
    ];

    fn problems_in(module: &str, source: &str) -> Vec<String> {
        Vec::from_iter(problems(&Modules::of(&[(module, source)])))
    }

    #[test]
    fn io_outside_the_client_is_refused_however_it_is_written() {
        for source in SOURCES_WITH_IO {
            for module in ["lib", "planner/load", "planner/client"] {
                assert_eq!(problems_in(module, source).len(), 1, "{module}: {source}");
            }
        }
        assert_eq!(
            problems_in("json", "use std::{fmt, fs as files};"),
            ["json.rs uses std::fs, but only client/ may do I/O"]
        );
    }

    #[test]
    fn the_client_may_do_io() {
        for source in SOURCES_WITH_IO {
            assert_eq!(problems_in("client", source), [""; 0]);
            assert_eq!(problems_in("client/transport", source), [""; 0]);
        }
    }

    #[test]
    fn pure_code_comments_strings_and_tests_do_no_io() {
        let source = r#"
            use std::{fmt::Write as _, io::{self, Write}, time::Duration};
            use kube::{Resource, api::ObjectMeta, core::*};
            /// Unlike `std::fs`, this is not async.
            fn f(process: u32, print: bool) -> io::Result<()> {
                if print != (process > 0) { write!(out, "tokio::spawn {}", env!("NAME")) }
            }
            mod tests { async fn g() { println!("{:?}", std::fs::read("a")) } }
        "#;
        assert_eq!(problems_in("json", source), [""; 0]);
    }
}
