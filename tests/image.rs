//! Builds the template's Dockerfile with buildah, and runs the image on the node. It is a step of a
//! release: `cargo xtask test --suite image`.
//!
//! No registry can be reached, so the two base images are made from this machine's files.

use std::{fs, path::Path, process::Command};

use operator_tests::{
    crates::{new_operator, run, target},
    node::{Image, output, the_templates_operator_loses_no_edit},
    *,
};

const IMAGE: &str = "local.test/my-operator:built";

const CARGO_CONFIG: &str = r#"
[source.crates-io]
replace-with = "vendored"
[source.vendored]
directory = "/vendor"
"#;

/// buildah, with its images in the node's memory.
fn buildah(line: &str) -> Command {
    let state = Path::new(xtask::node::STATE).join("buildah");
    fs::create_dir_all(&state).unwrap();
    let policy = state.join("policy.json");
    fs::write(&policy, r#"{"default": [{"type": "insecureAcceptAnything"}]}"#).unwrap();
    let mut buildah = Command::new("buildah");
    buildah.env("TMPDIR", &state).arg("--root").arg(state.join("root"));
    buildah.arg("--runroot").arg(state.join("run")).arg("--storage-driver=overlay");
    buildah.args(line.split(' ')).arg("--signature-policy").arg(policy);
    buildah
}

fn give_to_buildah(image: Image) -> Result<()> {
    let archive = image.archive(&[])?;
    output(buildah("pull").arg(format!("docker-archive:{}", archive.display())))?;
    Ok(fs::remove_file(archive)?)
}

/// An image whose /bin and /lib lead into /usr, as Debian's do.
fn with_merged_usr(name: &str) -> Result<Image> {
    let image = Image::new(name)?;
    for folder in ["bin", "sbin", "lib", "lib64"] {
        fs::create_dir_all(image.path("usr").join(folder))?;
        std::os::unix::fs::symlink(Path::new("usr").join(folder), image.path(folder))?;
    }
    Ok(image)
}

/// This machine's Rust and C toolchains, and the crates that `made` depends on.
fn rust_image(name: &str, made: &Path) -> Result<Image> {
    let mut image = with_merged_usr(name)?;
    let mut copy = Command::new("cp");
    copy.args(["--archive", "--force"]).arg(xtask::node::build_tools().join("."));
    output(copy.arg(image.path("usr")))?;
    std::os::unix::fs::symlink("gcc", image.path("usr/bin/cc"))?;

    let toolchain = output(Command::new("rustc").args(["--print", "sysroot"]))?;
    for folder in ["bin", "lib"] {
        image = image
            .copy(Path::new(toolchain.trim()).join(folder), Path::new("/rust").join(folder))?;
    }
    for program in ["cargo", "rustc"] {
        let path = Path::new("/rust/bin").join(program);
        std::os::unix::fs::symlink(path, image.path("usr/bin").join(program))?;
    }
    let vendor = image.path("vendor");
    run(made, env!("CARGO"), &["vendor", "--respect-source-config", vendor.to_str().unwrap()]);
    image.file("/.cargo/config.toml", CARGO_CONFIG)
}

/// A copy of the SDK's files, without its target folder.
fn sdk_context(folder: &Path) -> Result<String> {
    let context = folder.join("sdk");
    fs::create_dir(&context)?;
    let copy = r#"git ls-files -z --cached --others --exclude-standard |
        tar --create --null --files-from=- | tar --extract -C "$1""#;
    output(Command::new("sh").args(["-c", copy, "sh"]).arg(&context).current_dir(root()))?;
    Ok(format!("sdk={}", context.display()))
}

#[tokio::test]
async fn the_templates_dockerfile_gives_an_image_that_runs_on_the_node() -> Result<()> {
    assert!(xtask::node::is_running(), "run this test with `cargo xtask test --suite image`");
    let folder = tempfile::tempdir()?;
    let made = new_operator(folder.path(), &[]);
    // This brings Cargo.lock up to date, as the template's README asks, and gives the chart's writer.
    run(&made, env!("CARGO"), &["build", "--bins", "--example", "xtask"]);
    let binary = target().join("debug/my-operator");

    let dockerfile = fs::read_to_string(made.join("Dockerfile"))?;
    let bases: Vec<_> = dockerfile
        .lines()
        .filter_map(|line| line.strip_prefix("FROM ")?.split(' ').next())
        .collect();
    let [builder, runtime] = bases[..] else { panic!("the Dockerfile has the bases {bases:?}") };
    give_to_buildah(rust_image(&format!("docker.io/library/{builder}"), &made)?)?;
    give_to_buildah(Image::new(runtime)?.distroless_libraries_of(&binary)?)?;

    // The host's network is that of the node here, which has no route out.
    let mut build = buildah("build --pull-never --isolation=oci --runtime=runc --network=host");
    build.args(["--tag", IMAGE, "--build-context", &sdk_context(folder.path())?]);
    output(build.arg(&made))?;
    let archive = folder.path().join("image.tar");
    output(
        buildah("push").arg(IMAGE).arg(format!("docker-archive:{}:{IMAGE}", archive.display())),
    )?;
    output(Command::new("ctr").args(["images", "import"]).arg(archive))?;

    the_templates_operator_loses_no_edit(&binary, IMAGE).await;
    Ok(())
}
