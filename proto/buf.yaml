version: v2
lint:
  use:
    - STANDARD
  except:
    # The files lie in the Python package that their generated code belongs to.
    - PACKAGE_DIRECTORY_MATCH
breaking:
  use:
    - FILE
