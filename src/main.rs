fn main() -> std::process::ExitCode {
    shmwarden::main()
}
