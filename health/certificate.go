package health

// ProblemCertificate is raised while pluto doesn't have the files of --cert-dir, or their certificate has expired.
const ProblemCertificate ProblemCode = "certificate"
