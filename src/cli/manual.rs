//! `shmwarden manual`: writes the man pages and shell completions that the packages ship, from the `--help` texts.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;

use super::failure::{Failure, Outcome};

const NAME: &str = "shmwarden";

/// The folder below `share` in which each shell finds completions.
const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions"),
    (Shell::Zsh, "zsh/site-functions"),
    (Shell::Fish, "fish/vendor_completions.d"),
];

const CLOSING_SECTIONS: &str = r#".SH "EXIT STATUS"
0 on success, 1 on failure, and 2 for bad usage or a bad config.
3 if \fBdoctor\fR found a critical problem or \fBexplain\fR recognised no error.
\fBrun\fR exits with the status of its command.
.SH FILES
.TP
.I /etc/shmwarden/config.toml
The config file, which is optional.
.TP
.I /var/lib/shmwarden
The agent's state: incidents and the audit log. $STATE_DIRECTORY overrides it.
.TP
.I /run/shmwarden
The agent's socket. $RUNTIME_DIRECTORY overrides it.
"#;

/// Write man pages and shell completions
#[derive(clap::Args)]
pub struct Args {
    /// A share folder, such as ~/.local/share
    folder: PathBuf,
}

pub fn run(args: Args) -> Outcome {
    let command = super::Cli::command();
    write_pages(command.clone(), &args.folder.join("man/man1"))
        .and_then(|()| write_completions(&command, &args.folder))
        .map_err(|error| Failure::failed(format!("cannot write to {}: {error}", args.folder.display())))?;
    Ok(ExitCode::SUCCESS)
}

fn write_pages(command: Command, folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let mut command = command.disable_help_subcommand(true);
    command.build();
    for page in visible_subcommands(&command).chain([command.clone()]) {
        let page = Man::new(page).source(format!("{NAME} {}", env!("CARGO_PKG_VERSION"))).manual("User Commands");
        let mut file = fs::File::create(folder.join(page.get_filename()))?;
        page.render(&mut file)?;
        file.write_all(CLOSING_SECTIONS.as_bytes())?;
    }
    Ok(())
}

fn write_completions(command: &Command, share: &Path) -> io::Result<()> {
    // clap_complete offers hidden commands too, so it gets a copy without them.
    let mut visible = Command::new(NAME)
        .version(env!("CARGO_PKG_VERSION"))
        .args(command.get_arguments().cloned())
        .subcommands(visible_subcommands(command));
    for (shell, folder) in COMPLETIONS {
        let folder = share.join(folder);
        fs::create_dir_all(&folder)?;
        let written = clap_complete::generate_to(shell, &mut visible, NAME, &folder)?;
        if shell == Shell::Bash {
            fs::rename(written, folder.join(NAME))?;
        }
    }
    Ok(())
}

fn visible_subcommands(command: &Command) -> impl Iterator<Item = Command> {
    command.get_subcommands().filter(|subcommand| !subcommand.is_hide_set()).cloned()
}
