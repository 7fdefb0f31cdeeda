version: v2
modules:
  - path: protos
lint:
  use:
    - STANDARD
    - COMMENT_RPC
    - COMMENT_SERVICE
  # The protocol fixes these names.
  ignore_only:
    PACKAGE_VERSION_SUFFIX: [protos/inference]
    ENUM_VALUE_PREFIX: [protos/inference]
    ENUM_ZERO_VALUE_SUFFIX: [protos/inference]
breaking:
  use:
    - FILE
