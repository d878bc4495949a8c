//! Makes container images from local files, since the node can reach no registry.

use std::{
    env, fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use super::{
    STATE, debian_root,
    packages::debian_program,
    shell::{command, output},
};

/// What a distroless `cc` image has.
const DISTROLESS_LIBRARIES: [&str; 7] =
    ["ld-linux", "libc.", "libm.", "libgcc_s.", "libdl.", "libpthread.", "librt."];

/// An image of one layer, whose files are gathered in a folder. It works only beside a node.
pub struct Image {
    name: String,
    folder: PathBuf,
    user: u32,
}

impl Image {
    /// An image with an empty /tmp and nothing else. `name` is as a pod would give it.
    pub fn new(name: &str) -> Result<Self> {
        let folder = Path::new(STATE).join("images").join(name.replace(['/', ':'], "-"));
        let image = Self { name: name.into(), folder, user: 0 };
        fs::create_dir_all(image.path("tmp"))?;
        fs::set_permissions(image.path("tmp"), fs::Permissions::from_mode(0o1777))?;
        Ok(image)
    }

    /// Where the image's file `path` is gathered.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        self.folder.join("root").join(path.strip_prefix("/").unwrap_or(path))
    }

    /// The UID of the image's process.
    pub fn user(self, user: u32) -> Self {
        Self { user, ..self }
    }

    /// Adds a file that anyone may read and run.
    pub fn file(self, path: &str, text: &str) -> Result<Self> {
        let file = self.make_parent(path.as_ref())?;
        fs::write(&file, text)?;
        fs::set_permissions(file, fs::Permissions::from_mode(0o755))?;
        Ok(self)
    }

    /// Adds the machine's file or folder `source` as `path`. A link inside a folder stays a link.
    pub fn copy(self, source: impl AsRef<Path>, path: impl AsRef<Path>) -> Result<Self> {
        let copy = self.make_parent(path.as_ref())?;
        output(command("cp --recursive -H --no-target-directory").arg(source.as_ref()).arg(copy))?;
        Ok(self)
    }

    /// Adds a shell and the usual commands in /bin.
    pub fn busybox(self) -> Result<Self> {
        let busybox = debian_program(&debian_root(), "busybox")?;
        let image = self.copy(&busybox, "/bin/busybox")?;
        for applet in output(Command::new(busybox).arg("--list"))?.lines() {
            if applet != "busybox" {
                symlink("busybox", image.path("bin").join(applet))?;
            }
        }
        Ok(image)
    }

    /// Adds the shared libraries that the machine's `program` needs, at the paths they have there.
    pub fn libraries_of(mut self, program: impl AsRef<Path>) -> Result<Self> {
        for library in linked_libraries(program.as_ref())? {
            if !self.path(&library).exists() {
                self = self.copy(&library, &library)?;
            }
        }
        Ok(self)
    }

    /// Like [`libraries_of`](Self::libraries_of), but fails if the template's base image would lack
    /// one of the libraries.
    pub fn distroless_libraries_of(self, program: impl AsRef<Path>) -> Result<Self> {
        for library in linked_libraries(program.as_ref())? {
            let is_there = DISTROLESS_LIBRARIES.iter().any(|known| library.contains(known));
            ensure!(is_there, "a distroless image lacks {library}");
        }
        self.libraries_of(program)
    }

    /// Gives the image to containerd.
    pub fn load(self, entrypoint: &[&str]) -> Result<()> {
        let archive = self.archive(entrypoint)?;
        output(command("ctr images import").arg(&archive))?;
        Ok(fs::remove_file(archive)?)
    }

    /// Writes the image as `docker save` would, and returns the file.
    pub fn archive(self, entrypoint: &[&str]) -> Result<PathBuf> {
        let in_folder = |line: &str| output(command(line).current_dir(&self.folder));
        in_folder("tar --create --file=layer.tar --directory=root .")?;
        let sum = in_folder("sha256sum layer.tar")?;
        let digest = sum.split(' ').next().context("sha256sum has printed nothing")?;

        // `{:?}` gives JSON for the plain ASCII that names and commands have here.
        let config = format!(
            r#"{{"os": "linux", "architecture": {:?},
                "config": {{"Entrypoint": {entrypoint:?}, "User": "{}", "Env": ["PATH=/usr/bin:/bin"]}},
                "rootfs": {{"type": "layers", "diff_ids": ["sha256:{digest}"]}}}}"#,
            architecture(),
            self.user
        );
        let manifest = format!(
            r#"[{{"Config": "config.json", "RepoTags": [{:?}], "Layers": ["layer.tar"]}}]"#,
            self.name
        );
        fs::write(self.folder.join("config.json"), config)?;
        fs::write(self.folder.join("manifest.json"), manifest)?;

        let archive = self.folder.with_added_extension("tar");
        let mut tar = command("tar --create config.json manifest.json layer.tar --file");
        output(tar.arg(&archive).current_dir(&self.folder))?;
        fs::remove_dir_all(&self.folder)?;
        Ok(archive)
    }

    /// Makes the folder for the image's file `path`, and returns [`Self::path`].
    fn make_parent(&self, path: &Path) -> Result<PathBuf> {
        let file = self.path(path);
        fs::create_dir_all(file.parent().context("an image's file needs a name")?)?;
        Ok(file)
    }
}

fn linked_libraries(program: &Path) -> Result<Vec<String>> {
    let listing = output(Command::new("ldd").arg(program))?;
    let mut libraries = Vec::new();
    // A line is `NAME => PATH (ADDRESS)`, or for the loader `PATH (ADDRESS)`.
    for line in listing.lines() {
        if let Some(start) = line.find('/')
            && let Some((path, _address)) = line[start..].rsplit_once(" (")
        {
            libraries.push(path.to_owned());
        }
    }
    Ok(libraries)
}

/// The machine's architecture as Go names it.
fn architecture() -> &'static str {
    match env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}
