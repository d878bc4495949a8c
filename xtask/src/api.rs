//! Keeps public-api.txt in step with all that a user's program can depend on.
//!
//! Rust items are read from rustdoc's pages, which show re-exports as users see them.

use std::{collections::BTreeSet, fs, path::Path, process::Command};

use anyhow::{Context, Result, ensure};

use crate::cargo;

const CRATES: [&str; 2] = ["operator_runtime", "operator_testkit"];
const HEADER: &str = "# The public surface. `cargo xtask api` rewrites this file.\n";

pub fn run(check: bool) -> Result<()> {
    let mut doc = cargo::command();
    doc.args(["doc", "--workspace", "--lib", "--no-deps", "--locked"])
        .env("RUSTDOCFLAGS", "-D warnings");
    cargo::run(&mut doc)?;
    let mut lines = BTreeSet::new();
    for name in CRATES {
        items(&cargo::target().join("doc").join(name), name, &mut lines)?;
    }
    flags(&mut lines)?;
    options(&mut lines)?;
    let file = cargo::root().join("public-api.txt");
    let known = fs::read_to_string(&file).unwrap_or_default();
    let known: BTreeSet<_> =
        known.lines().filter(|line| !line.starts_with('#')).map(str::to_owned).collect();
    known.difference(&lines).for_each(|line| println!("- {line}"));
    lines.difference(&known).for_each(|line| println!("+ {line}"));
    ensure!(
        !check || known == lines,
        "the public surface has changed; run `cargo xtask api`. If the manual showed a line that \
         has gone, give the upgrade step in CHANGELOG.md"
    );
    if known != lines {
        fs::write(file, lines.iter().fold(HEADER.to_owned(), |text, line| text + line + "\n"))?;
    }
    Ok(())
}

/// Each piece of `page` that stands between `begin` and `end`.
fn pieces<'a>(page: &'a str, begin: &'a str, end: &'a str) -> impl Iterator<Item = &'a str> {
    page.split(begin).skip(1).filter_map(move |rest| Some(rest.split_once(end)?.0))
}

/// Without tags, on one line.
fn plain(html: &str) -> String {
    let html = html.replace("<div", " <div");
    let text: String = html
        .split('<')
        .enumerate()
        .map(
            |(index, part)| {
                if index == 0 { part } else { part.split_once('>').unwrap_or_default().1 }
            },
        )
        .collect();
    let entities = [
        ("&lt;", "<"),
        ("&gt;", ">"),
        ("&#39;", "'"),
        ("&quot;", "\""),
        ("&amp;", "&"),
        (" ⓘ", ""),
    ];
    let text =
        entities.iter().fold(text, |text, (entity, character)| text.replace(entity, character));
    text.split_whitespace().collect::<Vec<_>>().join(" ").replace("( ", "(").replace(", )", ")")
}

fn items(folder: &Path, module: &str, lines: &mut BTreeSet<String>) -> Result<()> {
    let read = |file: &str| {
        fs::read_to_string(folder.join(file)).with_context(|| format!("rustdoc wrote no {file}"))
    };
    let prelude = read("prelude/index.html").unwrap_or_default();
    lines.extend(
        pieces(&prelude, "<code>pub use ", ";</code>")
            .map(|path| format!("{module}::prelude: {}", plain(path))),
    );
    for link in
        pieces(&read("all.html")?, "<li><a href=\"", "</a>").filter(|link| !link.starts_with('#'))
    {
        let (file, name) = link.split_once("\">").context("rustdoc's list of items has changed")?;
        let page = read(file)?;
        let mut add = |text: &str| lines.insert(format!("{module}::{}: {text}", plain(name)));
        // What the prelude takes from other crates is theirs to define.
        if name.starts_with("prelude::") {
            add("is there");
            continue;
        }
        let own = page.split("id=\"blanket-implementations\"").next().unwrap_or_default();
        let (own, automatic) =
            own.split_once("id=\"synthetic-implementations\"").unwrap_or((own, ""));
        let inherent = own
            .split("id=\"deref-methods")
            .next()
            .unwrap_or_default()
            .split("id=\"trait-implementations\"")
            .next()
            .unwrap_or_default();
        let declarations = pieces(own, "<pre class=\"rust item-decl\">", "</pre>");
        let headers = pieces(own, "<h3 class=\"code-header\">", "</h3>").chain(pieces(
            inherent,
            "<h4 class=\"code-header\">",
            "</h4>",
        ));
        // A `#[non_exhaustive]` type may grow, and its members have lines of their own.
        let declarations = declarations.map(|html| {
            if plain(html).contains("#[non_exhaustive]") {
                html.split(" {").next().unwrap_or(html)
            } else {
                html
            }
        });
        let fields = pieces(inherent, "class=\"structfield section-header\">", "</code>");
        declarations.chain(fields).chain(headers).for_each(|html| _ = add(&plain(html)));
        let automatic = pieces(automatic, "<h3 class=\"code-header\">", "</h3>").map(plain);
        automatic
            .filter(|text| text.contains(" Send for") || text.contains(" Sync for"))
            .for_each(|text| _ = add(&text));
    }
    Ok(())
}

fn flags(lines: &mut BTreeSet<String>) -> Result<()> {
    let minimal =
        cargo::build_examples()?.remove("minimal").context("there is no minimal example")?;
    let help = |arguments: &[&str]| {
        Ok::<_, anyhow::Error>(String::from_utf8(
            Command::new(&minimal).env_clear().args(arguments).arg("-h").output()?.stdout,
        )?)
    };
    let overview = help(&[])?;
    let commands = pieces(&overview, "Commands:\n", "\n\n")
        .flat_map(str::lines)
        .filter_map(|line| line.split_whitespace().next());
    for command in commands.filter(|command| *command != "help") {
        let help = help(&[command])?;
        let flags = help.lines().map(str::trim).filter(|line| line.starts_with('-'));
        lines.extend(
            flags.map(|line| {
                format!("command {command}: {}", line.split("  ").next().unwrap_or(line))
            }),
        );
        lines.extend(pieces(&help, "[env: ", "=").map(|variable| format!("variable {variable}")));
    }
    Ok(())
}

/// The attributes' options, and the metrics and routes, from the tables that the tests hold against
/// the code.
fn options(lines: &mut BTreeSet<String>) -> Result<()> {
    let read =
        |file: &str| fs::read_to_string(cargo::root().join(file)).with_context(|| file.to_owned());
    let table = read("operator-macros/src/attribute.rs")?.replace(char::is_whitespace, "");
    lines.extend(pieces(&table, "option(\"", "\"").map(|option| format!("option {option}")));
    let monitoring = read("docs/monitoring.md")?;
    lines.extend(
        pieces(&monitoring, "\n| `operator_", "`")
            .map(|metric| format!("metric operator_{metric}")),
    );
    lines.extend(pieces(&monitoring, "\n| `/", "`").map(|route| format!("route /{route}")));
    Ok(())
}
