//! The agent reloads its config when the file changes, and keeps the previous config if the new one is invalid.

use nix::sys::signal::Signal;

use crate::support::{Agent, eventually, sandbox, sh, shmwarden, stdout_of};

fn wait_for_mode(agent: &Agent, mode: &str) {
    agent.wait_for("shmwarden_gc_mode", &[("mode", mode)], 1.0);
}

#[test]
fn the_config_is_reloaded_however_it_is_replaced() {
    sandbox::run(|| {
        let mode = |mode| format!("printf '[gc]\\nmode = \"{mode}\"'");
        // As Kubernetes lays out a ConfigMap.
        sh(&format!(
            "mkdir -p etc/v1; cd etc; {} >v1/c.toml; ln -s v1 ..data; ln -s ..data/c.toml c.toml",
            mode("off")
        ));
        let agent = Agent::start_with(&mut shmwarden(&["serve", "--config", "etc/c.toml"]));
        wait_for_mode(&agent, "off");
        for (new, command) in [
            ("enforce", "mkdir v2; MODE >v2/c.toml; ln -s v2 ..new; mv -T ..new ..data; rm -r v1"),
            ("off", "MODE >new; mv new c.toml"),
            ("enforce", "MODE >c.toml"),
            ("off", "mv c.toml c.toml~; MODE >c.toml"),
            ("dry-run", "cd ..; rm -r etc; mkdir etc; MODE >etc/c.toml"),
        ] {
            sh(&format!("cd etc; {}", command.replace("MODE", &mode(new))));
            wait_for_mode(&agent, new);
        }
    });
}

#[test]
fn an_invalid_config_is_logged_once_and_the_previous_one_stays() {
    sandbox::run(|| {
        let agent = Agent::start("[gc]\nmode = 'off'");
        std::fs::write(&agent.config, "[gc]\nmode = 'enforce'\nmin_age = 'soon'").unwrap();
        let scrape = agent.wait_for("shmwarden_config_last_reload_successful", &[], 0.0);
        assert_eq!(scrape.sum("shmwarden_gc_mode", &[("mode", "off")]), 1.0);
        assert!(stdout_of(&mut shmwarden(&["status"])).contains("config.toml:3: gc.min_age"));
        sh("touch config.toml; sleep 1");
        let logged_errors = || agent.log().matches("keeping the previous config: config.toml:3: gc.min_age: ").count();
        assert_eq!(logged_errors(), 1);
        agent.job.signal(Signal::SIGHUP);
        eventually("SIGHUP logs the error again", || (logged_errors() == 2).then_some(()));

        std::fs::write(&agent.config, "").unwrap();
        agent.wait_for("shmwarden_config_last_reload_successful", &[], 1.0);
        wait_for_mode(&agent, "dry-run");
    });
}

#[test]
fn a_web_config_that_needs_a_restart_shows_as_not_in_use() {
    sandbox::run(|| {
        let agent = Agent::start("");
        std::fs::write(&agent.config, "[web]\nconfig_file = '/etc/shmwarden/web.yml'").unwrap();
        agent.wait_for("shmwarden_web_config_last_reload_successful", &[], 0.0);
        agent.wait_for_log("web.config_file has changed; restart the agent");
        std::fs::write(&agent.config, "").unwrap();
        agent.wait_for("shmwarden_web_config_last_reload_successful", &[], 1.0);
    });
}

#[test]
fn a_default_config_that_is_created_later_is_loaded() {
    sandbox::run(|| {
        sh("mount -t tmpfs etc /etc");
        let agent = Agent::start_with(&mut shmwarden(&["serve"]));
        sh("mkdir /etc/shmwarden; printf '[gc]\\nmode = \"off\"' >/etc/shmwarden/config.toml");
        wait_for_mode(&agent, "off");
    });
}
