//! Checks that the runtime's modules import only from lower layers, and that no crate has an import
//! circle.
//!
//! The layers are read from the table in docs/architecture.md, so that the page cannot go stale.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use anyhow::{Result, anyhow, ensure};
use proc_macro2::{Delimiter, TokenStream, TokenTree};

use crate::cargo;

const RUNTIME: &str = "operator-runtime/src";
const CRATES: [&str; 8] = [
    RUNTIME,
    "operator-core/src",
    "operator-macros/src",
    "operator-testkit/src",
    "tests/support",
    "xtask/src",
    "xtask/bench/src",
    "xtask/soak/src",
];

/// A module or an item, from the crate's root.
type ItemPath = Vec<String>;
/// What each module's file imports, and the file's name.
type Modules = BTreeMap<ItemPath, (Vec<ItemPath>, String)>;

pub fn run() -> Result<()> {
    let mut problems = Vec::new();
    for folder in CRATES {
        let mut modules = Modules::new();
        read_folder(Path::new(folder), &[], &mut modules)?;
        if folder == RUNTIME {
            problems.extend(upward_imports(
                &modules,
                &fs::read_to_string(cargo::root().join("docs/architecture.md"))?,
            ));
        }
        problems.extend(circles(&modules));
    }
    ensure!(
        problems.is_empty(),
        "see \"Layers\" in docs/architecture.md:\n{}",
        problems.join("\n")
    );
    Ok(())
}

fn read_folder(folder: &Path, parent: &[String], modules: &mut Modules) -> Result<()> {
    for entry in fs::read_dir(cargo::root().join(folder))? {
        let file = folder.join(entry?.file_name());
        let (name, whole) =
            (file.file_stem().unwrap_or_default().to_string_lossy(), cargo::root().join(&file));
        let mut module = parent.to_vec();
        module.extend((!["mod", "lib", "main"].contains(&&*name)).then(|| name.to_string()));
        if whole.is_dir() {
            read_folder(&file, &module, modules)?;
        } else if file.extension().is_some_and(|extension| extension == "rs") && name != "tests" {
            add(modules, module, &file.to_string_lossy(), &fs::read_to_string(whole)?)?;
        }
    }
    Ok(())
}

fn add(modules: &mut Modules, module: ItemPath, file: &str, source: &str) -> Result<()> {
    let mut paths = Vec::new();
    find_paths(source.parse().map_err(|error| anyhow!("{file}: {error}"))?, &mut paths);
    let absolute = |path: ItemPath| {
        let mut whole = module.clone();
        for segment in path {
            match &*segment {
                "crate" => whole.clear(),
                "super" => drop(whole.pop()),
                "self" => {}
                _ => whole.push(segment),
            }
        }
        whole
    };
    let imports = paths.into_iter().map(absolute).collect();
    modules.insert(module, (imports, file.into()));
    Ok(())
}

/// Collects the paths in `use` items, and those elsewhere that begin with `crate` or `super`.
fn find_paths(tokens: TokenStream, paths: &mut Vec<ItemPath>) {
    let tokens: Vec<_> = tokens.into_iter().collect();
    let word = |at: usize| {
        if let Some(TokenTree::Ident(word)) = tokens.get(at) {
            word.to_string()
        } else {
            String::new()
        }
    };
    for (at, token) in tokens.iter().enumerate() {
        match (token, &*word(at)) {
            (TokenTree::Group(group), _) if word(at.wrapping_sub(1)) != "tests" => {
                find_paths(group.stream(), paths)
            }
            (_, "use") => read_tree(&tokens[at + 1..], Vec::new(), paths),
            (_, "super") if word(at.wrapping_sub(3)) == "super" => {}
            (_, "crate" | "super") => read_tree(&tokens[at..], Vec::new(), paths),
            _ => {}
        }
    }
}

/// Reads the `a::{b, c::d}` that `tokens` begin with.
fn read_tree(tokens: &[TokenTree], mut path: ItemPath, paths: &mut Vec<ItemPath>) {
    let is = |token: &TokenTree, wanted| matches!(token, TokenTree::Punct(punct) if punct.as_char() == wanted);
    match tokens {
        [TokenTree::Ident(segment), one, two, rest @ ..] if is(one, ':') && is(two, ':') => {
            path.push(segment.to_string());
            read_tree(rest, path, paths);
        }
        [TokenTree::Ident(last), ..] => paths.push([path, vec![last.to_string()]].concat()),
        [TokenTree::Group(group), ..] if group.delimiter() == Delimiter::Brace => {
            for branch in
                group.stream().into_iter().collect::<Vec<_>>().split(|token| is(token, ','))
            {
                read_tree(branch, path.clone(), paths);
            }
        }
        _ => paths.push(path),
    }
}

/// The modules that an import goes through: the one that it names, and those behind each re-export.
fn sources<'a>(modules: &'a Modules, mut import: &'a ItemPath) -> Vec<&'a ItemPath> {
    let mut found = Vec::new();
    while let Some((module, (imports, _))) =
        modules.iter().rfind(|(module, _)| import.starts_with(module))
        && !found.contains(&module)
    {
        found.push(module);
        let name = import.get(module.len());
        import =
            imports.iter().find(|known| name.is_some() && known.last() == name).unwrap_or(import);
    }
    found
}

/// Each import as the importing module, the imported one, and a text that names the file and the
/// import.
fn edges(modules: &Modules) -> Vec<(&ItemPath, &ItemPath, String)> {
    let mut edges = Vec::new();
    for (from, (imports, file)) in modules {
        for import in imports {
            let text = format!("{file} imports crate::{}", import.join("::"));
            edges.extend(sources(modules, import).into_iter().map(|to| (from, to, text.clone())));
        }
    }
    edges
}

fn upward_imports(modules: &Modules, page: &str) -> BTreeSet<String> {
    let mut layers = BTreeMap::new();
    for cells in page.lines().map(|line| line.split('|').collect::<Vec<_>>()) {
        if let [_, number, names, ..] = cells[..]
            && let Ok(layer) = number.trim().parse::<u32>()
        {
            layers.extend(
                names.split('`').skip(1).step_by(2).map(|name| (name.trim_end_matches('/'), layer)),
            );
        }
    }
    let unlisted =
        modules.iter().filter(|(module, _)| module.len() == 1 && !layers.contains_key(&*module[0]));
    let mut problems: BTreeSet<_> =
        unlisted.map(|(_, (_, file))| format!("{file} is in no layer")).collect();
    for (from, to, text) in edges(modules) {
        let layer = |module: &ItemPath| layers.get(&**module.first()?);
        if let (Some(own), Some(other)) = (layer(from), layer(to))
            && other >= own
            && from[0] != to[0]
        {
            problems.insert(format!(
                "{text}, but `{}` is in layer {other} and `{}` in {own}",
                to[0], from[0]
            ));
        }
    }
    problems
}

/// A module counts together with its children, so an import is one between two siblings.
fn circles(modules: &Modules) -> Vec<String> {
    let mut imports = BTreeMap::new();
    for (from, to, text) in edges(modules) {
        if let Some(depth) = from.iter().zip(to).position(|(one, other)| one != other) {
            imports.entry((&from[..=depth], &to[..=depth])).or_insert(text);
        }
    }
    // What is left after this lies on a circle, or between two.
    loop {
        let (importers, imported): (BTreeSet<_>, BTreeSet<_>) = imports.keys().copied().unzip();
        if imports
            .extract_if(.., |(from, to), _| !imported.contains(from) || !importers.contains(to))
            .count()
            == 0
        {
            return imports
                .into_values()
                .map(|text| format!("{text}, which is part of a circle"))
                .collect();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: &str = "| 1 | `low`, `beside` | Leaves |\n| 2 | `high/` | The rest |";

    fn modules(files: &[(&str, &str)]) -> Modules {
        let mut modules = Modules::new();
        for (name, source) in files {
            let module = name.split('/').filter(|part| *part != "lib").map(str::to_owned).collect();
            add(&mut modules, module, &format!("{name}.rs"), source).unwrap();
        }
        modules
    }

    fn upward(low: &str) -> Vec<String> {
        let files = [
            ("lib", "pub use high::Top;"),
            ("low", low),
            ("beside", ""),
            ("high", "use crate::low::A;"),
        ];
        upward_imports(&modules(&files), PAGE).into_iter().collect()
    }

    #[test]
    fn an_import_from_above_is_named_with_its_file_however_it_is_written() {
        assert_eq!(
            upward("use crate::{high::{Top as T}};"),
            ["low.rs imports crate::high::Top, but `high` is in layer 2 and `low` in 1"]
        );
        for source in [
            "use crate::Top;",
            "fn f() { super::high::f() }",
            "use crate::high::*;",
            "use crate::beside;",
        ] {
            assert_eq!(upward(source).len(), 1, "{source}");
        }
    }

    #[test]
    fn comments_strings_and_tests_import_nothing() {
        let source = "/// [`crate::high`]\npub(crate) const A: &str = \"crate::high\"; mod tests \
                      { use crate::high; }";
        assert_eq!(upward(source), [""; 0]);
    }

    #[test]
    fn a_module_in_no_layer_is_refused() {
        assert!(upward_imports(&modules(&[("new", "")]), PAGE).contains("new.rs is in no layer"));
    }

    #[test]
    fn a_circle_is_found_through_a_parents_re_exports() {
        let parent = ("p", "pub use self::{a::A, b::B}; pub struct Own;");
        assert_eq!(
            circles(&modules(&[parent, ("p/a", "use super::B;"), ("p/b", "use super::Own;")])),
            [""; 0]
        );
        assert_eq!(
            circles(&modules(&[parent, ("p/a", "use super::B;"), ("p/b", "use super::A;")])),
            [
                "p/a.rs imports crate::p::B, which is part of a circle",
                "p/b.rs imports crate::p::A, which is part of a circle"
            ]
        );
    }
}
